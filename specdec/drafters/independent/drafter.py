"""Draft a whole block in one pass of the independent drafter."""

from collections.abc import Sequence
from functools import partial
from itertools import accumulate, islice
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from specdec.decoding.drafting import LoadedDrafter, PaddedDraft, Proposer
from specdec.decoding.request import Request
from specdec.drafters.independent.model import MASK_TOKEN, EncodedSources, SpecDrafter
from specdec.drafters.native import NativeDrafts
from specdec.drafters.trees import MOST_GUESSES, Chain, Tree
from specdec.kernels.bindings import Pointer, buffer, integers, struct
from specdec.model.blocks import Block
from specdec.model.cache import store_fields
from specdec.model.graphs import bucket, to_device
from specdec.model.native import decoder_fields
from specdec.model.recording import Graphs
from specdec.model.runners import NativeRunner

_MASK = -1
_SHORTEST_GRAPH_INPUT = 32


def independent_drafter(model: SpecDrafter) -> LoadedDrafter:
    config = model.config.model
    # Each source is held twice: by itself, and joined with the others of its batch.
    values = 2 * (config.decoder.cached_values + 2 * config.width)
    token_bytes = values * model.decoder.dtype.itemsize
    if isinstance(model.decoder.runner, NativeRunner):
        native = partial(NativeIndependentDrafter, model, _weights_struct(model))
        return LoadedDrafter(native, None, token_bytes)
    eager, in_graph = partial(IndependentDrafter, model), partial(IndependentGraphDrafter, model)
    return LoadedDrafter(eager, in_graph, token_bytes)


class IndependentDrafter(Proposer):
    def __init__(self, model: SpecDrafter) -> None:
        self._model, self._sources = model, _Sources(model)

    def draft(self, requests: Sequence[Request]) -> list[Block]:
        blocks = {request: request.empty_block() for request in requests}
        counts = {r: n for r in requests if (n := min(r.draft_limit, _mask_count(self._model, r)))}
        if counts:
            probabilities = self._logits(counts, requests).softmax(dim=-1)
            best = probabilities.topk(min(MOST_GUESSES, probabilities.shape[1]))
            guesses = map(dict, map(zip, best.indices.tolist(), best.values.tolist()))
            for request, count in counts.items():
                grow = _tree if _branches(request) else _chain
                blocks[request] = grow(request, list(islice(guesses, count)))
        return list(blocks.values())

    def decode_alone(self, requests: Sequence[Request], block_size: int) -> None:
        """Finish the requests with no verifier, by keeping every block whole. This is lossy."""
        while running := [request for request in requests if not request.is_finished]:
            counts = {r: min(block_size, _mask_count(self._model, r)) for r in running}
            log_probs = self._logits(counts, running).log_softmax(dim=-1).cpu()
            for request, own in zip(running, log_probs.split(list(counts.values())), strict=True):
                history, kept = list(request.tokens), []
                for row, scores in zip(own, own.clone(), strict=True):
                    request.rules.apply(scores, history)
                    history.append(token := int(scores.argmax()))
                    kept.append(float(row[token]))
                    if request.rules.finish_reason(history):
                        break
                request.extend(history[len(request.tokens) :], kept, None)

    def _logits(self, counts: dict[Request, int], batch: Sequence[Request]) -> Tensor:
        """float32 [sum of counts, vocabulary]: for each request's next few positions."""
        model = self._model
        # Always give the model as many masks as it was trained with, even for a shorter draft.
        inputs = [request.tokens[1:] + [_MASK] * _mask_count(model, request) for request in counts]
        lengths = [len(own) for own in inputs]
        wanted = [
            start + len(request.tokens) - 1 + depth
            for (request, count), start in zip(
                counts.items(), accumulate([0, *lengths]), strict=False
            )
            for depth in range(count)
        ]
        tokens = _joined(inputs, model.device)
        states = model.decode(self._sources.of(list(counts), batch), tokens, tokens < 0, lengths)
        return model.output(states[wanted]).float()


class IndependentGraphDrafter:
    """The same drafter over padded batches, whose static shapes suit CUDA graphs. Chains only."""

    reads_states = False

    def __init__(self, model: SpecDrafter, graphs: Graphs) -> None:
        self._model, self._sources, self._graphs = model, _Sources(model), graphs

    def start(self, requests: Sequence[Request]) -> None:
        self._sources.encode(requests)  # not in `draft`: it makes the host wait for the device

    def draft(self, requests: Sequence[Request]) -> PaddedDraft | None:
        model = self._model
        if not any(request.draft_limit and _mask_count(model, request) for request in requests):
            return None
        padded = [*requests, *[requests[0]] * (bucket(len(requests)) - len(requests))]
        masks = [_mask_count(model, request) for request in padded]
        # A request with no room for a mask still gets one, and its guess is discarded.
        inputs = [
            r.tokens[1:] + [_MASK] * n if n else [_MASK] for r, n in zip(padded, masks, strict=True)
        ]
        width = min(bucket(max(map(len, inputs)), _SHORTEST_GRAPH_INPUT), model.max_positions)
        sources = self._sources.of(padded, requests)
        described = [
            [source_length, len(tokens), tokens.index(_MASK), count, *tokens]
            + [0] * (width - len(tokens))
            for source_length, tokens, count in zip(sources.lengths, inputs, masks, strict=True)
        ]
        longest = max(sources.lengths)
        padding = (0, 0, 0, bucket(longest, _SHORTEST_GRAPH_INPUT) - longest)
        tensors = [F.pad(sources.attended, padding), F.pad(sources.copied, padding)]
        tensors.append(to_device(described, model.device))
        draft = self._graphs.run(self._blocks, (), tensors)
        return PaddedDraft(*(part[: len(requests)] for part in draft))

    def _blocks(self, attended: Tensor, copied: Tensor, described: Tensor) -> tuple[Tensor, ...]:
        """The parts of a `PaddedDraft`, [requests, block size] each."""
        model, tokens = self._model, described[:, 4:]
        source_lengths, lengths, first_masks, counts = described[:, :4].unbind(1)
        states = model.decode_padded(attended, copied, source_lengths, tokens, lengths)
        depths = torch.arange(model.config.block_size, device=tokens.device)
        positions = (first_masks[:, None] + depths).clamp(max=tokens.shape[1] - 1)
        logits = model.output(states.take_along_dim(positions[..., None], dim=1))
        confidence, guesses = logits.float().softmax(dim=2).max(dim=2)
        guesses, parents, path_probs = PaddedDraft.chains(guesses, confidence)
        return guesses, parents, path_probs.masked_fill(depths >= counts[:, None], -1)


class _Sources:
    """Caches the drafter's encoding of a batch's sources. Equal sources are encoded once."""

    def __init__(self, model: SpecDrafter) -> None:
        self._model = model
        self._encoded: dict[tuple[int, ...], EncodedSources] = {}
        # The last pass's sources and their joined encodings, which the next pass usually needs too.
        self._last: tuple[list[list[int]], EncodedSources] | None = None

    def encode(self, requests: Sequence[Request]) -> None:
        keys = dict.fromkeys(map(self._key, requests))
        if new := [source for source in keys if source not in self._encoded]:
            tokens = _joined(new, self._model.device)
            encoded = self._model.encode(tokens, [len(source) for source in new])
            self._encoded |= {source: encoded.select([row]) for row, source in enumerate(new)}

    def of(self, requests: Sequence[Request], batch: Sequence[Request]) -> EncodedSources:
        """The encodings for `requests`, a subset of `batch`. Those outside `batch` are dropped."""
        sources = [request.source for request in requests]
        if self._last is None or self._last[0] != sources:
            self.encode(requests)
            in_use = self._encoded.keys() & map(self._key, batch)
            self._encoded = {source: self._encoded[source] for source in in_use}
            own = [self._encoded[self._key(request)] for request in requests]
            self._last = sources, EncodedSources.join(own)
        return self._last[1]

    def _key(self, request: Request) -> tuple[int, ...]:
        return tuple(request.source[: self._model.config.model.encoder.max_positions])


def _branches(request: Request) -> bool:
    """Whether to draft a tree, of which more is accepted than of a chain with as many tokens.

    A block size asks for the paper's chain, and under a lossy rule the draft decides the text.
    """
    return request.settings.block_size is None and not request.settings.acceptance.is_lossy


def _chain(request: Request, guesses: list[dict[int, float]]) -> Block:
    """`guesses` has each mask's likeliest tokens, the best first, with their probabilities."""
    chain = Chain(request)
    for guess in guesses:
        chain.add(*next(iter(guess.items())))
    return chain.block


def _tree(request: Request, guesses: list[dict[int, float]]) -> Block:
    """No mask sees another's token, so all nodes of one depth have the same guesses."""
    tree = Tree(request)
    for guess in guesses:
        tree.grow([guess] * len(tree.frontier))
    return tree.block()


def _mask_count(model: SpecDrafter, request: Request) -> int:
    room = model.max_positions - (len(request.tokens) - 1)
    return max(min(model.config.block_size, room), 0)


def _joined(rows: Sequence[Sequence[int]], device: torch.device) -> Tensor:
    return torch.tensor([value for row in rows for value in row], device=device)


class NativeIndependentDrafter(Proposer):
    """The same drafts from one call to the C code."""

    def __init__(self, model: Any, weights: Pointer) -> None:
        self._model, self._weights, self._sources = model, weights, _Sources(model)
        self._drafts = NativeDrafts(model.output.library.draft_independent)

    def draft(self, requests: Sequence[Request]) -> list[Block]:
        fitting = [request for request in requests if _mask_count(self._model, request)]
        blocks = iter(self._drafts.blocks(fitting, partial(self._prepare, requests)))
        return [next(blocks) if r in fitting else r.empty_block() for r in requests]

    def _prepare(self, batch: Sequence[Request], requests: list[Request]) -> Sequence[object]:
        sources = self._sources.of(requests, batch)
        return (
            self._weights,
            struct("Store", **store_fields(sources.attended.contiguous())),
            buffer(sources.copied.contiguous()),
            integers(sources.lengths),
            integers([_branches(request) for request in requests]),
        )


def _weights_struct(model: Any) -> Pointer:
    decoder = model.decoder
    queries = model.copy_query and model.copy_query(decoder.positions.weight).contiguous()
    return struct(
        "Independent",
        decoder=decoder_fields(decoder, decoder.runner, model.output, 1.0),
        distances=buffer(model.distances and model.distances.weight),
        copy_queries=buffer(queries),
        mask_token=MASK_TOKEN,
        block_size=model.config.block_size,
    )
