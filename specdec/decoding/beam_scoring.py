"""A pass of beam search on each backend: the nodes' states, and their best next tokens."""

from collections.abc import Hashable, Iterator
from itertools import islice

import torch
from torch import Tensor

from specdec.decoding.beam import NODES_AT_ONCE, BeamStep, Scored
from specdec.decoding.beam_search import Candidate, Node, Search
from specdec.decoding.drafting import Row
from specdec.decoding.packing import request_list
from specdec.decoding.ranking import top_k
from specdec.decoding.request import Request
from specdec.decoding.tensor_rules import RuleInputs, TensorRules, tensor_rules
from specdec.kernels.bindings import buffer, call, zeros
from specdec.model.blocks import bucket
from specdec.model.cache import FIRST_CAPACITY, PaddedCache
from specdec.model.passes import Pass


class TorchBeamStep(BeamStep):
    """On a GPU, a pass is one graph. With the C kernels, it serves the rules that those lack."""

    @property
    def stores(self) -> tuple:
        return (self.cache,)

    @staticmethod
    def batch_key(request: Request) -> Hashable:
        assert request.settings.beams
        return request.settings.beams.size, request.rules.shared_part()

    def scored(self, nodes: list[tuple[Search, list[Node]]], count: int) -> Scored:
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
        for first in range(0, len(states), NODES_AT_ONCE):
            own = slice(first, first + NODES_AT_ONCE)
            scores = log_probs = self.model.logits(states[own]).log_softmax(dim=-1)
            if forced is not None or not rules.are_idle:
                own_forced = None if forced is None else forced[own]
                scores = rules.scores(log_probs, histories[own], positions[own], own_forced)
            if rules.given.renormalizes:  # a row whose tokens are all banned stays so
                scores = scores - scores.logsumexp(-1, keepdim=True).nan_to_num(neginf=0)
            best, tokens = top_k(scores, count, False)
            parts.append(torch.stack([tokens.float(), best, log_probs.gather(1, tokens)], dim=1))
        return parts[0] if len(parts) == 1 else torch.cat(parts)


class NativeBeamStep(BeamStep):
    @staticmethod
    def batch_key(request: Request) -> Hashable:
        return request.settings.beams and request.settings.beams.size

    def scored(self, nodes: list[tuple[Search, list[Node]]], count: int) -> Scored:
        states = self.model.decode(self.cache, [search.block(own) for search, own in nodes])
        rows = [Row(s.request, s.request.slot, node.tokens, []) for s, own in nodes for node in own]
        return Scored(states, range(len(rows)), self._candidates(states, rows, count))

    def _candidates(self, states: Tensor, rows: list[Row], count: int) -> Iterator[list[Candidate]]:
        native = self.model.native
        assert native
        for first in range(0, len(rows), NODES_AT_ONCE):
            own = slice(first, first + NODES_AT_ONCE)
            requests, found = request_list(rows[own]), zeros("Candidate", len(rows[own]) * count)
            given = native.decoder, requests, buffer(states[own]), count
            call(native.library.best_candidates, *given, found)
            candidates = (Candidate(each.token, each.score, each.log_prob) for each in found.data)
            yield from (list(islice(candidates, count)) for _ in rows[own])
