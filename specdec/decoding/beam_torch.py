"""A pass of beam search in PyTorch: the nodes' states, and their best next tokens."""

from collections.abc import Hashable
from typing import NamedTuple

import torch
from torch import Tensor

from specdec.decoding.beam import BeamStep
from specdec.decoding.beam_search import Candidate, Node, TreeSearch
from specdec.decoding.ranking import top_k
from specdec.decoding.request import Request
from specdec.decoding.step import overflow_error
from specdec.decoding.tensor_rules import RuleInputs, TensorRules, tensor_rules
from specdec.kernels.bindings import C
from specdec.model.blocks import bucket
from specdec.model.cache import FIRST_CAPACITY, PaddedCache
from specdec.model.passes import Pass


class Scored(NamedTuple):
    # [any, width]
    states: Tensor
    # For each node: its row of the states, and its best next tokens.
    rows: list[int]
    candidates: list[list[Candidate]]


class TorchBeamStep(BeamStep[TreeSearch]):
    """On a GPU, a pass is one graph. With the C kernels, it serves the rules that those lack."""

    @property
    def stores(self) -> tuple:
        return (self.cache,)

    @staticmethod
    def batch_key(request: Request) -> Hashable:
        assert request.settings.beams
        return request.settings.beams.size, request.rules.shared_part()

    def new_search(self, request: Request) -> TreeSearch:
        return TreeSearch(request)

    def advance(self, searches: list[TreeSearch], guesses: list[list], keeps_states: bool) -> None:
        pairs = [(s, s.unscored() + own) for s, own in zip(searches, guesses, strict=True)]
        needed = max(search.candidates_needed for search in searches)
        scored = self._scored(pairs, min(needed, self.model.config.decoder.vocab_size))
        states = self.graphs.copy_out(scored.states) if keeps_states else None
        flat = [(search, node) for search, own in pairs for node in own]
        for (search, node), row, candidates in zip(
            flat, scored.rows, scored.candidates, strict=True
        ):
            node.pass_states, node.row = states, row
            node.candidates = search.usable(node, candidates)
            if error := overflow_error([candidates[0].log_prob]):
                search.request.error = error
        for search in searches:
            if not search.request.error:
                search.advance()

    def _scored(self, nodes: list[tuple[TreeSearch, list[Node]]], count: int) -> Scored:
        """One pass over each search's nodes, for the `count` best tokens after each node."""
        graphs, blocks = self.graphs, [search.block(own) for search, own in nodes]
        contexts = [(search.rules, node.tokens) for search, own in nodes for node in own]
        rules, rows = tensor_rules(contexts[0][0], graphs.device), [*range(len(contexts))]
        if isinstance(self.cache, PaddedCache):
            inputs, tokens = Pass.of(blocks, self.cache)
            size = tokens.shape[1]
            rows = [b.slot * size + index for b in blocks for index in range(len(b.tokens))]
            by_row, width = dict(zip(rows, contexts, strict=True)), max(len(c[1]) for c in contexts)
            contexts = [by_row.get(row, contexts[0]) for row in range(tokens.numel())]
            message = inputs, tokens, rules.inputs(contexts, bucket(width, FIRST_CAPACITY))
            states, best = graphs.run("verify", self._pass, rules, count, *graphs.send(message))
        else:
            states = self.model.decode(self.cache, blocks, graphs)
            best = self._best(rules, count, states, graphs.send(rules.inputs(contexts)))
        found = best.tolist()
        candidates = [
            list(map(Candidate, map(int, found[row][0]), *found[row][1:])) for row in rows
        ]
        return Scored(states, rows, candidates)

    def _pass(
        self, rules: TensorRules, count: int, inputs: Pass, tokens: Tensor, contexts: RuleInputs
    ) -> tuple[Tensor, Tensor]:
        assert isinstance(self.cache, PaddedCache)
        states = self.model.run_pass(self.cache, inputs, tokens)
        return states, self._best(rules, count, states, contexts)

    def _best(self, rules: TensorRules, count: int, states: Tensor, contexts: RuleInputs) -> Tensor:
        """[nodes, 3, count] in float32: the fields of each node's `Candidate`s.

        As in transformers' beam search, the logit rules act on log-probabilities.
        """
        parts, (histories, positions, forced) = [], contexts
        for first in range(0, len(states), C.NODES_AT_ONCE):
            own = slice(first, first + C.NODES_AT_ONCE)
            scores = log_probs = self.model.logits(states[own]).log_softmax(dim=-1)
            if forced is not None or not rules.are_idle:
                own_forced = None if forced is None else forced[own]
                scores = rules.scores(log_probs, histories[own], positions[own], own_forced)
            if rules.given.renormalizes:  # a row whose tokens are all banned stays so
                scores = scores - scores.logsumexp(-1, keepdim=True).nan_to_num(neginf=0)
            best, tokens = top_k(scores, count, False)
            parts.append(torch.stack([tokens.float(), best, log_probs.gather(1, tokens)], dim=1))
        return parts[0] if len(parts) == 1 else torch.cat(parts)
