"""Draft a tree with the attached drafter in PyTorch, which native.py is tested against."""

from collections.abc import Sequence
from itertools import accumulate, islice

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from specdec.decoding.drafting import Proposer
from specdec.decoding.request import Request
from specdec.drafters.attached.head import Frontier, Head
from specdec.drafters.attached.model import AttachedModel, recent_tokens
from specdec.drafters.attached.pointer_generator import NO_TOKEN, CopyCandidates
from specdec.drafters.trees import MOST_GUESSES, Tree
from specdec.model.backend import Backend
from specdec.model.blocks import Block, Ragged, tokens_and_positions
from specdec.model.cache import KVCache


class AttachedWeights:
    """The network and the verifier's embeddings, packed for drafting."""

    def __init__(
        self,
        model: AttachedModel,
        embedding: nn.Module,
        backend: Backend,
        target_ids: Sequence[int] | None = None,
    ) -> None:
        """`embedding` is the verifier's. `target_ids` gives each source token's id in it."""
        table = embedding.weight
        assert isinstance(table, Tensor)
        self.model, self.embedding, self.device = model, table, backend.device
        self.target_ids = target_ids
        shortlist_table = model.shortlist_table(table)
        # An int8 table has a scale for each row. Only the shortlist needs it, because every other
        # use layer-normalises the rows.
        if (scales := getattr(embedding, "scales", None)) is not None:
            shortlist_table *= scales[model.vocabulary, None]
        self.shortlist_logits = backend.rounded_linear(shortlist_table)
        self.vocabulary_logits = backend.rounded_linear(
            model.output_vectors(table, model.vocabulary), model.vocabulary_bias
        )
        self.runner = backend.runner(list(model.layers), nn.Identity(), model.bias_by_offset())

    def read_source(self, cache: KVCache, request: Request) -> CopyCandidates:
        """Store a source's keys and values in its slot, and return its copy candidates."""
        model, source = self.model, request.source_as(self.target_ids)
        tokens, encoded = torch.tensor(source, device=self.device), request.encoder_states.float()
        shortlist = model.shortlist(self.shortlist_logits, encoded)
        layout = Ragged([len(tokens)], self.device)
        keys_values, candidates = model.read_sources(
            self.embedding, tokens, encoded, shortlist, layout
        )
        for layer, memory in enumerate(keys_values):
            cache.store_sources(layer, [request.slot], [len(memory)], memory)
        return candidates


class AttachedDrafter(Proposer):
    reads_states = True

    def __init__(self, weights: AttachedWeights) -> None:
        self._weights, self._model = weights, weights.model
        stack = weights.model.config.stack
        self._cache = weights.runner.new_cache(stack, torch.float32, weights.device)
        self._head = Head(weights.model, weights.embedding, weights.vocabulary_logits)
        # A source is read at its first draft, so a request that never drafts costs nothing.
        self._unread_slots: set[int] = set()

    def start(self, requests: Sequence[Request]) -> None:
        self._unread_slots.update(request.slot for request in requests)

    def draft(self, requests: Sequence[Request]) -> list[Block]:
        trees = {request: Tree(request) for request in requests}
        if drafting := [request for request in requests if request.draft_limit]:
            self._read_sources(
                [request for request in drafting if request.slot in self._unread_slots]
            )
            self._grow(drafting, [trees[request] for request in drafting])
        return [tree.block() for tree in trees.values()]

    def _read_sources(self, requests: list[Request]) -> None:
        if requests:
            self._cache.open([r.slot for r in requests], [len(r.source) for r in requests])
        for request in requests:
            self._head.start(request.slot, self._weights.read_source(self._cache, request))
            self._unread_slots.remove(request.slot)

    def _grow(self, requests: list[Request], trees: list[Tree]) -> None:
        max_depth = min(self._model.config.block_size, max(r.draft_limit for r in requests))
        for request in requests:
            unread = request.tokens[max(self._cache.lengths[request.slot], 1) :]
            self._head.update_coverage(request.slot, unread)
        hidden = self._run_backbone(requests, max_depth)
        slots, parents = [request.slot for request in requests], None
        for depth in range(max_depth):
            recent = [recent_tokens(node.history) for tree in trees for node in tree.frontier]
            if not recent:
                break
            counts = [len(tree.frontier) for tree in trees]
            frontier = Frontier(slots, counts, recent, parents)
            probabilities, tokens = self._head.expand(frontier, hidden[:, depth], MOST_GUESSES)
            distributions = map(_distribution, tokens.tolist(), probabilities.tolist())
            parents = [
                first + parent
                for tree, count, first in zip(trees, counts, accumulate([0, *counts]), strict=False)
                for parent in tree.grow(list(islice(distributions, count)))
            ]

    def _run_backbone(self, requests: list[Request], max_depth: int) -> Tensor:
        """Cache the new anchors, and run the newest at each depth: [requests, max_depth, width]."""
        model, cache, device = self._model, self._cache, self._weights.device
        new, decoder_states = zip(
            *(unread_anchors(r, cache.lengths[r.slot]) for r in requests), strict=True
        )
        # Each request is one causal chain: its new anchors, with the newest repeated for each
        # depth.
        blocks, anchors, depths = [], [], []
        wanted: list[int] = []
        for request, tokens, end in zip(requests, new, accumulate(map(len, new)), strict=True):
            blocks.append(Block.chain(request.slot, tokens + tokens[-1:] * (max_depth - 1)))
            anchors += [*range(end - len(tokens), end - 1), *[end - 1] * max_depth]
            depths += [*[0] * (len(tokens) - 1), *range(max_depth)]
            wanted += range(len(depths) - max_depth, len(depths))

        ids, positions = tokens_and_positions(blocks, cache.lengths, device)
        embedded = model.embed(self._weights.embedding, ids)
        anchored = model.anchors(
            torch.cat(decoder_states)[anchors].float(), embedded, ids != NO_TOKEN
        )
        queries = model.queries(anchored, torch.tensor(depths, device=device), positions)
        states = self._weights.runner.decode(queries, cache, blocks)
        for request, tokens in zip(requests, new, strict=True):
            cache.keep(request.slot, range(len(tokens)))
        return states[wanted].unflatten(0, (len(requests), max_depth))


def unread_anchors(request: Request, cached: int) -> tuple[list[int], Tensor]:
    """The request's tokens past the `cached` ones, and the [tokens, width] states that chose them.

    No state chose the start token, so it is given as `NO_TOKEN`, with a state of zeros.
    """
    tokens, is_first = request.tokens[max(cached, 1) :], not cached
    states = F.pad(request.last_states(len(tokens)), (0, 0, is_first, 0))
    return [NO_TOKEN] * is_first + tokens, states


def _distribution(tokens: list[int], probabilities: list[float]) -> dict[int, float]:
    # The extended vocabulary may list a token twice. The repeat has probability 0, so drop it.
    return {token: p for token, p in zip(tokens, probabilities, strict=True) if p > 0}
