"""Draft a tree with the attached drafter in PyTorch. native.py does so in C."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from specdec.decoding.drafting import (
    PaddedDraft,
    Proposer,
    Row,
    RowTensors,
    Workspace,
    rows_by_slot,
)
from specdec.decoding.request import Request
from specdec.decoding.tensor_rules import TensorRules, tensor_rules
from specdec.drafters.attached.model import RECENT_TOKENS, AttachedModel, recent_tokens
from specdec.drafters.attached.pointer_generator import NO_TOKEN, CopyCandidates, ExtendedVocabulary
from specdec.drafters.tensor_tree import MOST_GUESSES, TensorTree
from specdec.model.backend import Backend
from specdec.model.blocks import Ragged, to_device
from specdec.model.cache import Extent, KVCache
from specdec.model.passes import Pass
from specdec.model.runners import TorchRunner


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

    def read_source(self, cache: KVCache, slot: int, request: Request) -> CopyCandidates:
        """Store a source's keys and values in its slot, and return its copy candidates."""
        model, source = self.model, request.source_as(self.target_ids)
        tokens, encoded = torch.tensor(source, device=self.device), request.encoder_states.float()
        shortlist = model.shortlist(self.shortlist_logits, encoded)
        layout = Ragged([len(tokens)], self.device)
        keys_values, candidates = model.read_sources(
            self.embedding, tokens, encoded, shortlist, layout
        )
        for layer, memory in enumerate(keys_values):
            cache.store_sources(layer, [slot], [len(memory)], memory)
        return candidates


class AttachedDrafter(Proposer):
    def __init__(self, weights: AttachedWeights, workspace: Workspace) -> None:
        self._weights, self._model, self._graphs = weights, weights.model, workspace.graphs
        self._cache = workspace.graphs.new_cache(weights.model.config.stack, torch.float32)
        # By slot: the copy candidates, and their coverage up to the newest token.
        self._candidates: dict[int, CopyCandidates] = {}
        self._coverage: dict[int, Tensor] = {}
        # The last pass's slots and their joined sources, which the next pass is likely to reuse.
        self._joined: tuple[list[int], list[Tensor]] | None = None

    def start(self, rows: Sequence[Row]) -> None:
        self._cache.open([row.slot for row in rows], [len(row.request.source) for row in rows])
        for row in rows:
            candidates = self._weights.read_source(self._cache, row.slot, row.request)
            self._candidates[row.slot] = candidates
            self._coverage[row.slot] = candidates.empty_coverage()
        self._joined = None

    def draft(self, rows: Sequence[Row]) -> PaddedDraft:
        cache, graphs = self._cache, self._graphs
        count = graphs.size(1 + max(row.limit for row in rows)) - 1
        depth = min(self._model.config.block_size, count)
        unread = {row.slot: len(row.tokens) - cache.lengths[row.slot] for row in rows}
        extent = cache.extent({slot: new + depth - 1 for slot, new in unread.items()})
        padded = rows_by_slot(extent, rows)
        inputs = self._inputs(padded, graphs.size(max(unread.values())), extent)
        inputs += RowTensors.of(padded, depth, graphs)
        settings = tensor_rules(rows[0].request.rules, graphs.device), extent, count
        coverage, *draft = graphs.run(self._trees, settings, inputs, cache.stores)
        for row in rows:
            cache.lengths[row.slot] = len(row.tokens)
            self._coverage[row.slot] = coverage[row.slot - extent.first, None]
        return PaddedDraft(*draft).select([row.slot - extent.first for row in rows])

    def _inputs(self, rows: list[Row], window: int, extent: Extent) -> list[Tensor]:
        integers, states, coverage = [], [], []
        for row in rows:
            cached, covered = self._cache.lengths[row.slot], self._coverage[row.slot]
            # No state chose the start token, so it is given as `NO_TOKEN`, with a state of zeros.
            new, is_first = row.tokens[max(cached, 1) :], not cached
            spare = window - is_first - len(new)
            unread = [NO_TOKEN] * is_first + new + [NO_TOKEN] * spare
            integers.append([cached, *recent_tokens(row.tokens), *unread])
            states.append(F.pad(row.last_states(len(new)), (0, 0, is_first, spare)))
            coverage.append(F.pad(covered, (0, extent.source - covered.shape[2])))
        slots = [row.slot for row in rows]
        if self._joined is None or self._joined[0] != slots:
            joined = CopyCandidates.join([self._candidates[slot] for slot in slots], extent.source)
            extended = ExtendedVocabulary.of(self._model.vocabulary, joined)
            self._joined = slots, [*vars(extended).values(), *vars(joined).values()]
        tensors = [to_device(integers, self._graphs.device), torch.stack(states).float()]
        return [*tensors, torch.cat(coverage), *self._joined[1]]

    def _trees(
        self,
        rules: TensorRules,
        extent: Extent,
        count: int,
        integers: Tensor,
        states: Tensor,
        coverage: Tensor,
        *tensors: Tensor,
    ) -> tuple[Tensor, ...]:
        """Returns each row's new coverage, then a `PaddedDraft`'s fields.

        integers: each row's cached length, recent tokens, and unread tokens, padded.
        states: [rows, unread, width], the verifier's states that chose the unread tokens.
        tensors: the fields of an `ExtendedVocabulary`, `CopyCandidates` and `RowTensors`.
        """
        model, weights, rows = self._model, self._weights, RowTensors(*tensors[-4:])
        extended, candidates = ExtendedVocabulary(*tensors[:2]), CopyCandidates(*tensors[2:-4])
        starts, recent, new = integers.tensor_split([1, 1 + RECENT_TOKENS], 1)
        hidden = self._run_backbone(extent, rows, starts[:, 0], new, states)
        for tokens in new.unbind(1):
            updated = candidates.update_coverage(coverage, tokens, slice(None))
            coverage = updated.where((tokens != NO_TOKEN)[:, None, None], coverage)

        tree, covered = TensorTree(rows, rules, count, self._graphs), coverage
        for queries in hidden.unbind(1):
            owners = tree.frontier.rows
            read = model.read_recent(recent, model.embed(weights.embedding, recent))
            final, copy_logits = model.head(
                queries[owners], read, covered, candidates, tree.frontier
            )
            logits = weights.vocabulary_logits(final)
            if not (grown := tree.grow(*extended.top_k(logits, copy_logits, owners, MOST_GUESSES))):
                break
            parents, tokens = grown
            covered = candidates.update_coverage(covered[parents], tokens, tree.frontier.rows)
            recent = torch.cat([tokens[:, None], recent[parents, :-1]], dim=1)
        return coverage, *tree.draft()

    def _run_backbone(
        self, extent: Extent, rows: RowTensors, starts: Tensor, new: Tensor, states: Tensor
    ) -> Tensor:
        """[rows, depth, width]. A row reads its new anchors, and the newest again at each depth."""
        model, runner, depth = self._model, self._weights.runner, rows.forced.shape[1]
        inputs = Pass.chains(extent, starts, rows.sizes[:, 2])
        layout, newest = inputs.layout, rows.sizes[:, 0] - starts - 1
        anchors = layout.rows, layout.columns.minimum(newest[layout.rows])
        depths, tokens = (layout.columns - anchors[1]).clamp(max=depth - 1), new[anchors]
        embedded = model.embed(self._weights.embedding, tokens)
        anchored = model.anchors(states[anchors], embedded, tokens != NO_TOKEN)
        queries = model.queries(anchored, depths, layout.unpad(inputs.positions))
        assert isinstance(runner, TorchRunner)
        hidden = layout.pad(runner.run(queries, self._cache, inputs))
        wanted = newest[:, None] + torch.arange(depth, device=newest.device)
        return hidden.take_along_dim(wanted[..., None], dim=1)
