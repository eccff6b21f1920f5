"""The step for a user's own acceptance rule. It serves both backends.

The rule is any Python code, so it runs outside the C code's round and outside CUDA graphs.
"""

import math
import time
from collections.abc import Hashable, Sequence
from itertools import accumulate

import torch
from torch import Tensor

from specdec.decoding.acceptance import CustomRule, Guesses
from specdec.decoding.drafting import Workspace
from specdec.decoding.members import BatchDrafter, Members
from specdec.decoding.ranking import top_tokens
from specdec.decoding.request import Request
from specdec.decoding.step import Accepted, PassReport, Plan
from specdec.decoding.tensor_rules import ruled_scores
from specdec.model.blocks import Block
from specdec.model.recording import Graphs


class CustomRuleStep:
    def __init__(self, members: Members, graphs: Graphs) -> None:
        self._model, self._graphs = members.model, graphs
        self.cache = self._model.new_cache(graphs)
        self.drafter = BatchDrafter(members, Workspace(self.cache, graphs))

    @staticmethod
    def batch_key(request: Request) -> Hashable:
        """A rule sees the guesses of its own call only."""
        return request.settings

    def start(self, requests: Sequence[Request]) -> None:
        self.drafter.forget([request.slot for request in requests])

    def run(self, plan: Plan) -> PassReport:
        began, rows, rule = time.perf_counter(), plan.rows, plan.rows[0].request.settings.acceptance
        assert isinstance(rule, CustomRule)
        blocks = self.drafter.blocks(plan)
        drafted = time.perf_counter()
        states = self._graphs.copy_out(self._model.decode(self.cache, blocks, self._graphs))
        logits = self._model.logits(states)
        log_probs = logits.log_softmax(dim=1)
        contexts = [
            (row.request.rules, row.tokens + block.draft_to(index))
            for row, block in zip(rows, blocks, strict=True)
            for index in range(len(block.tokens))
        ]
        scores = ruled_scores(logits, contexts)
        firsts = list(accumulate((len(block.tokens) for block in blocks), initial=0))
        verdicts = iter(_verdicts(rule, scores, blocks, firsts))
        following, counts = top_tokens(scores).tolist(), []

        for row, block, first in zip(rows, blocks, firsts, strict=False):
            path = _longest_path(block, [True, *(next(verdicts) for _ in block.tokens[1:])])
            tokens = block.draft_to(path[-1])
            if not (tokens and tokens[-1] in row.request.rules.eos_tokens):
                tokens.append(following[first + path[-1]])
            places = [first + index for index in path[: len(tokens)]]
            accepted = Accepted(path, tokens, log_probs[places, tokens].tolist(), slice(None))
            if row.request.settings.traces:
                row.request.trace.append(accepted.traced(block))
            self.cache.keep(row.slot, path)
            accepted.add_to(row.request, states[places], self.drafter.members.reads_states)
            counts.append(len(path) - 1)
        path_probs = [block.path_probs[1:] for block in blocks]
        seconds = drafted - began, time.perf_counter() - drafted
        return PassReport(path_probs, counts, firsts[-1], *seconds)


def _verdicts(
    rule: CustomRule, scores: Tensor, blocks: Sequence[Block], firsts: Sequence[int]
) -> list[bool]:
    """For each draft token, block after block. `scores` is [tokens, vocabulary]."""
    drafted = [
        (first + block.parents[i], block.tokens[i], len(block.paths[i]) - 2, block.path_probs[i])
        for block, first in zip(blocks, firsts, strict=False)
        for i in range(1, len(block.tokens))
    ]
    if not drafted:
        return []
    parents, tokens, depths, path_probs = (
        torch.tensor(column, device=scores.device) for column in zip(*drafted, strict=True)
    )
    log_probs = scores[parents].log_softmax(dim=1)
    # No rule may accept what the logit rules ban.
    is_allowed = log_probs.gather(1, tokens[:, None])[:, 0] > -math.inf
    guesses = Guesses(tokens=tokens, log_probs=log_probs, depths=depths, path_probs=path_probs)
    return (rule.accepts(guesses) & is_allowed).tolist()


def _longest_path(block: Block, acceptable: Sequence[bool]) -> list[int]:
    return max((path for path in block.paths if all(acceptable[i] for i in path)), key=len)
