"""One pass of the verifier over the rows' drafts."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate

from torch import Tensor

from specdec.decoding.acceptance import AcceptanceRule
from specdec.decoding.block_size import Outcome
from specdec.decoding.logit_rules import LogitRules
from specdec.decoding.proposals import Proposal
from specdec.decoding.rows import Row, TracedPass
from specdec.errors import SpecDecError
from specdec.model.blocks import Block
from specdec.model.cache import KVCache
from specdec.model.graphs import to_device
from specdec.model.transformer import EncoderDecoder


@dataclass(frozen=True)
class Verifier:
    model: EncoderDecoder
    acceptance: AcceptanceRule
    log_prob_temperature: float
    traces: bool

    def verify(
        self, cache: KVCache, proposals: Sequence[Proposal], rows: Mapping[int, Row]
    ) -> dict[int, Outcome]:
        """Extend each row by its kept draft tokens and one of the verifier's own."""
        blocks = [proposal.block for proposal in proposals]
        states = self.model.decode(cache, blocks)
        logits = self.model.logits(states)
        roots = [0, *accumulate(len(block.tokens) for block in blocks)]
        verdicts, own = self._judge(logits.clone(), proposals, roots)

        paths: list[list[int]] = []
        places, additions = [], []
        for proposal, block, root in zip(proposals, blocks, roots, strict=False):
            first = root - len(paths)  # roots have no verdict
            path = _longest_kept_path(block, verdicts[first : first + len(block.tokens) - 1])
            tokens = block.tokens_after_root(path[-1])
            if not tokens or tokens[-1] not in proposal.row.rules.eos_tokens:
                tokens.append(own[root + path[-1]])
            paths.append(path)
            places += [root + index for index in path[: len(tokens)]]
            additions.append(tokens)
        log_probs = iter(self._log_probs(logits, places, [t for new in additions for t in new]))

        for block, root, path, tokens in zip(blocks, roots, paths, additions, strict=False):
            row, kept_states = rows[block.slot], _some(states, [root + index for index in path])
            row.extend(tokens, [next(log_probs) for _ in tokens], kept_states)
            cache.keep(block.slot, path)
            if self.traces:
                row.trace.append(_traced(block, path, tokens))
        kept = zip(proposals, paths, strict=True)
        return {each.block.slot: Outcome(each.chances, len(path) - 1) for each, path in kept}

    def _judge(
        self, scores: Tensor, proposals: Sequence[Proposal], roots: list[int]
    ) -> tuple[list[bool], list[int]]:
        """A verdict for each draft token, and the verifier's own token after each token."""
        contexts, drafted, parents = [], [], []
        for proposal, root in zip(proposals, roots, strict=False):
            row, block = proposal.row, proposal.block
            histories = (row.tokens + block.tokens_after_root(i) for i in range(len(block.tokens)))
            contexts += [(row.rules, history) for history in histories]
            drafted += block.tokens[1:]
            parents += [root + path[-2] for path in block.paths[1:]]
        apply_rules(scores, contexts)
        edges = to_device(drafted, scores.device), to_device(parents, scores.device)
        acceptable, own = self.acceptance.judge(scores, *edges, proposals)
        return acceptable.tolist(), own.tolist()

    def _log_probs(self, logits: Tensor, places: list[int], tokens: list[int]) -> list[float]:
        logits = _some(logits, places)
        if self.log_prob_temperature != 1:
            logits = logits / self.log_prob_temperature
        table = logits.log_softmax(dim=-1)
        return checked(
            (table.numpy() if table.is_cpu else table)[range(len(tokens)), tokens].tolist()
        )


def apply_rules(logits: Tensor, contexts: Sequence[tuple[LogitRules, list[int]]]) -> None:
    """In place, on [tokens, vocabulary], by each token's rules and history."""
    table = logits.numpy() if logits.is_cpu else logits  # NumPy indexes ten times as fast
    rows: list[int] = []
    tokens: list[int] = []
    for index, (rules, history) in enumerate(contexts):
        tokens += (banned := rules.apply_all_but_bans(table[index], history))
        rows += [index] * len(banned)
    if tokens:  # all at once, as a GPU is waited for each time
        table[rows, tokens] = -math.inf


def checked(log_probs: list[float]) -> list[float]:
    if any(map(math.isnan, log_probs)):
        raise SpecDecError(
            "the model's scores are not numbers: it overflows in float16 (try bfloat16 or "
            "float32), or its weights are damaged"
        )
    return log_probs


def _some(rows: Tensor, rising: list[int]) -> Tensor:
    is_unbroken = rising[-1] - rising[0] == len(rising) - 1
    return rows[rising[0] : rising[-1] + 1] if is_unbroken else rows[rising]


def _longest_kept_path(block: Block, acceptable: list[bool]) -> list[int]:
    """`acceptable` has one verdict for each token after the root."""
    kept = (path for path in block.paths if all(acceptable[index - 1] for index in path[1:]))
    return max(kept, key=len)


def _traced(block: Block, path: list[int], tokens: list[int]) -> TracedPass:
    branch = path
    for other in block.paths:  # a drafter lists likelier tokens first
        if other[:-1] == branch:
            branch = other
    kept = len(path) - 1
    rejected = block.tokens_after_root(branch[-1])[kept:]
    return TracedPass(tokens[:kept], rejected, tokens[kept:], len(block.tokens) - 1)
