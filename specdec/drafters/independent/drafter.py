"""Draft a whole block in one pass of the independent drafter."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from specdec.decoding.drafting import (
    Description,
    NewProposer,
    PaddedDraft,
    Proposer,
    Row,
    RowTensors,
    padded_rows,
)
from specdec.decoding.request import Request
from specdec.decoding.tensor_rules import TensorRules, ruled_scores, tensor_rules
from specdec.drafters.independent.checkpoint import SpecDrafterCheckpoint
from specdec.drafters.independent.model import MASK_TOKEN, EncodedSources, SpecDrafter
from specdec.drafters.native import NativeDrafts
from specdec.drafters.tensor_tree import MOST_GUESSES, TensorTree
from specdec.kernels.bindings import Pointer, buffer, integers, struct
from specdec.model.blocks import Block, to_device
from specdec.model.cache import store_fields
from specdec.model.native import decoder_fields
from specdec.model.recording import Graphs
from specdec.model.transformer import EncoderDecoder

_MASK = -1
_SHORTEST_GRAPH_INPUT = 32


def independent_drafter(name: str, checkpoint: SpecDrafterCheckpoint) -> Description:
    def load(verifier: EncoderDecoder) -> NewProposer:
        model = checkpoint.load_model(verifier.backend)
        if not verifier.native:
            return lambda workspace: IndependentDrafter(model, workspace.graphs)
        weights = _weights_struct(model)
        return lambda _: NativeIndependentDrafter(model, weights)

    config = checkpoint.config.model
    # Each source is held twice: by itself, and joined with the others of its batch.
    values = 2 * (config.decoder.cached_values + 2 * config.width)
    return Description(
        name,
        load,
        max_block_size=checkpoint.config.block_size,
        token_bytes=lambda verifier: values * verifier.dtype.itemsize,
    )


class IndependentDrafter(Proposer):
    def __init__(self, model: SpecDrafter, graphs: Graphs) -> None:
        self._model, self._sources, self._graphs = model, _Sources(model), graphs

    def start(self, rows: Sequence[Row]) -> None:
        self._sources.start(rows)

    def draft(self, rows: Sequence[Row]) -> PaddedDraft:
        graphs, padded = self._graphs, padded_rows(rows, self._graphs)
        count = graphs.size(1 + max(row.limit for row in rows)) - 1
        depth, inputs = min(self._model.config.block_size, count), self._inputs(padded)
        if _branches(rows[0].request):
            inputs += RowTensors.of(padded, depth, graphs)
            rules = tensor_rules(rows[0].request.rules, graphs.device)
            draft = graphs.run(self._trees, (rules, count), inputs)
        else:
            draft = graphs.run(self._chains, (depth,), inputs)
        return PaddedDraft(*draft).select(range(len(rows)))

    def decode_alone(self, requests: Sequence[Request], block_size: int) -> None:
        """Finish the requests with no verifier, by keeping every block whole. This is lossy."""
        rows = [Row(request, slot, request.tokens, []) for slot, request in enumerate(requests)]
        self.start(rows)
        while rows := [row for row in rows if not row.request.is_finished]:
            log_probs = self._logits(block_size, *self._inputs(rows))[0].log_softmax(dim=2).cpu()
            for row, own in zip(rows, log_probs, strict=True):
                rules, history, kept = row.request.rules, list(row.tokens), []
                for guess in own[: _mask_count(self._model, row)]:
                    history.append(int(ruled_scores(guess[None], [(rules, history)]).argmax()))
                    kept.append(float(guess[history[-1]]))
                    if rules.finish_reason(history):
                        break
                row.request.extend(history[len(row.tokens) :], kept, None)

    def _inputs(self, rows: list[Row]) -> list[Tensor]:
        """The last arguments of `_logits`."""
        model, graphs, sources = self._model, self._graphs, self._sources.of(rows)
        # The model always gets as many masks as it was trained with, even for a shorter draft. A
        # row with no room for a mask still gets one, and its guess is discarded.
        masks = [_mask_count(model, row) for row in rows]
        inputs = [
            r.tokens[1:] + [_MASK] * n if n else [_MASK] for r, n in zip(rows, masks, strict=True)
        ]
        width = min(graphs.size(max(map(len, inputs)), _SHORTEST_GRAPH_INPUT), model.max_positions)
        described = [
            [source_length, len(tokens), count, *tokens] + [0] * (width - len(tokens))
            for source_length, tokens, count in zip(sources.lengths, inputs, masks, strict=True)
        ]
        tensors, longest = [sources.attended, sources.copied], max(sources.lengths)
        if spare := graphs.size(longest, _SHORTEST_GRAPH_INPUT) - longest:
            tensors = [F.pad(each, (0, 0, 0, spare)) for each in tensors]
        return [*tensors, to_device(described, model.device)]

    def _logits(
        self, depth: int, attended: Tensor, copied: Tensor, described: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The first masks' logits, [rows, depth, vocabulary], and whether each mask is there."""
        model, tokens = self._model, described[:, 3:]
        source_lengths, lengths, masks = described[:, :3].unbind(1)
        layout = self._graphs.layout(lengths, tokens.shape[1])
        states = model.decode_padded(attended, copied, source_lengths, tokens, lengths, layout)
        depths = torch.arange(depth, device=tokens.device)
        positions = ((lengths - masks)[:, None] + depths).clamp(max=tokens.shape[1] - 1)
        logits = model.output(states.take_along_dim(positions[..., None], dim=1).flatten(0, 1))
        return logits.float().unflatten(0, positions.shape), depths < masks[:, None]

    def _chains(self, depth: int, *inputs: Tensor) -> PaddedDraft:
        """The paper's draft: each mask's top token, whatever the logit rules say."""
        logits, is_there = self._logits(depth, *inputs)
        confidence, guesses = logits.softmax(dim=2).max(dim=2)
        draft = PaddedDraft.chains(guesses, confidence)
        return draft._replace(path_probs=draft.path_probs.where(is_there, -1))

    def _trees(self, rules: TensorRules, count: int, *tensors: Tensor) -> PaddedDraft:
        """No mask sees another's token, so all nodes of one depth have the same guesses."""
        rows = RowTensors(*tensors[3:])
        logits, is_there = self._logits(rows.forced.shape[1], *tensors[:3])
        probabilities, tokens = logits.softmax(dim=2).topk(min(MOST_GUESSES, logits.shape[2]))
        tree = TensorTree(rows, rules, count, self._graphs)
        for guess in zip(
            (probabilities * is_there[..., None]).unbind(1), tokens.unbind(1), strict=True
        ):
            if not tree.grow(*(part[tree.frontier.rows] for part in guess)):
                break
        return tree.draft()


class _Sources:
    """Caches the drafter's encoding of a batch's sources. Equal sources are encoded once."""

    def __init__(self, model: SpecDrafter) -> None:
        self._model = model
        self._encoded: dict[tuple[int, ...], EncodedSources] = {}
        self._by_slot: dict[int, tuple[int, ...]] = {}
        # The last pass's sources and their joined encodings, which the next pass usually needs too.
        self._last: tuple[list[tuple[int, ...]], EncodedSources] | None = None

    def start(self, rows: Sequence[Row]) -> None:
        model, longest = self._model, self._model.config.model.encoder.max_positions
        self._by_slot |= {row.slot: tuple(row.request.source[:longest]) for row in rows}
        in_use = dict.fromkeys(self._by_slot.values())
        self._encoded = {source: self._encoded[source] for source in in_use.keys() & self._encoded}
        if new := [source for source in in_use if source not in self._encoded]:
            tokens = to_device([token for source in new for token in source], model.device)
            encoded = model.encode(tokens, [len(source) for source in new])
            self._encoded |= {source: encoded.select([row]) for row, source in enumerate(new)}

    def of(self, rows: Sequence[Row]) -> EncodedSources:
        sources = [self._by_slot[row.slot] for row in rows]
        if self._last is None or self._last[0] != sources:
            self._last = sources, EncodedSources.join([self._encoded[each] for each in sources])
        return self._last[1]


def _branches(request: Request) -> bool:
    """Whether to draft a tree, of which more is accepted than of a chain with as many tokens.

    A block size asks for the paper's chain, and under a lossy rule the draft decides the text.
    """
    return request.settings.block_size is None and not request.settings.acceptance.is_lossy


def _mask_count(model: SpecDrafter, row: Row) -> int:
    room = model.max_positions - (len(row.tokens) - 1)
    return max(min(model.config.block_size, room), 0)


class NativeIndependentDrafter(Proposer):
    """The same drafts from one call to the C code."""

    def __init__(self, model: Any, weights: Pointer) -> None:
        self._model, self._weights, self._sources = model, weights, _Sources(model)
        self._drafts = NativeDrafts(model.output.library.draft_independent)

    def start(self, rows: Sequence[Row]) -> None:
        self._sources.start(rows)

    def draft(self, rows: Sequence[Row]) -> list[Block]:
        fitting = [row for row in rows if _mask_count(self._model, row)]
        blocks = iter(self._draft(fitting) if fitting else ())
        return [next(blocks) if row in fitting else row.empty_block() for row in rows]

    def _draft(self, rows: list[Row]) -> list[Block]:
        sources = self._sources.of(rows)
        return self._drafts.blocks(
            rows,
            self._weights,
            struct("Store", **store_fields(sources.attended.contiguous())),
            buffer(sources.copied.contiguous()),
            integers(sources.lengths),
            integers([_branches(row.request) for row in rows]),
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
