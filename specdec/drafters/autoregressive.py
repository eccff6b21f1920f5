"""Draft with a smaller model that has the verifier's vocabulary (Leviathan et al. 2023)."""

import math
from collections.abc import Sequence
from itertools import accumulate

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
    rows_by_slot,
)
from specdec.decoding.request import shared_length
from specdec.decoding.tensor_rules import TensorRules, tensor_rules
from specdec.drafters.trees import Chain
from specdec.loaders.fairseq.checkpoint import FairseqCheckpoint
from specdec.loaders.opening import AnyCheckpoint
from specdec.model.blocks import Block, to_device
from specdec.model.cache import Extent
from specdec.model.passes import Pass
from specdec.model.recording import Graphs
from specdec.model.transformer import EncoderDecoder

# A graph cannot stop at a doubtful token, so where the draft length adapts, a chain is this long.
_GRAPH_CHAIN_LENGTH = 3


def smaller_model(checkpoint: AnyCheckpoint) -> Description:
    def load(verifier: EncoderDecoder) -> NewProposer:
        model, size = checkpoint.load_model(verifier.backend), verifier.config.decoder.vocab_size
        return lambda workspace: (
            RecordedChains(model, size, workspace.graphs)
            if workspace.graphs.records
            else AutoregressiveDrafter(model, size)
        )

    return Description(
        checkpoint.name,
        load,
        samples=True,
        is_hugging_face_model=not isinstance(checkpoint, FairseqCheckpoint),
        token_bytes=lambda model: checkpoint.config.decoder.cached_values * model.dtype.itemsize,
    )


class AutoregressiveDrafter(Proposer):
    """The host reads each token, so it can draw it, or stop at a doubtful one."""

    def __init__(self, model: EncoderDecoder, verifier_vocab_size: int) -> None:
        self._model, self._verifier_vocab_size = model, verifier_vocab_size
        self._cache = model.new_cache()
        # By slot: the tokens that are in the cache.
        self._cached: dict[int, list[int]] = {}

    def start(self, rows: Sequence[Row]) -> None:
        self._model.start(self._cache, [row.slot for row in rows], _sources(self._model, rows))
        self._cached |= {row.slot: [] for row in rows}

    def draft(self, rows: Sequence[Row]) -> list[Block]:
        for row in rows:
            # Rejected tokens are forgotten. The newest is always fed again, for its logits.
            length = shared_length([self._cached[row.slot], row.tokens[:-1]])
            self._cached[row.slot], self._cache.lengths[row.slot] = row.tokens[:length], length
        chains = [Chain(row) for row in rows]
        while growing := [chain for chain in chains if self._can_grow(chain)]:
            Chain.grow(growing, Chain.scores(growing, self._next_logits(growing)))
        return [chain.block for chain in chains]

    def _can_grow(self, chain: Chain) -> bool:
        positions = self._model.config.decoder.max_positions
        # Another token costs a pass of this model too, so the threshold is higher.
        is_likely = chain.can_grow(math.sqrt(chain.row.threshold))
        return is_likely and (positions is None or len(chain.history) <= positions)

    def _next_logits(self, chains: list[Chain]) -> Tensor:
        """One pass of the small model: [chains, the verifier's vocabulary]."""
        vocab_size = self._model.config.decoder.vocab_size
        blocks = []
        for chain in chains:
            unseen = chain.history[len(self._cached[chain.row.slot]) :]
            blocks.append(Block.chain(chain.row.slot, _within(unseen, vocab_size)))
        ends = [end - 1 for end in accumulate(len(block.tokens) for block in blocks)]
        logits = self._model.logits(self._model.decode(self._cache, blocks)[ends])
        for chain, block in zip(chains, blocks, strict=True):
            self._cache.keep(block.slot, block.paths[-1])
            self._cached[block.slot] = list(chain.history)
        return _resized(logits, self._verifier_vocab_size)


class RecordedChains(Proposer):
    """A greedy chain in one graph."""

    def __init__(self, model: EncoderDecoder, verifier_vocab_size: int, graphs: Graphs) -> None:
        self._model, self._verifier_vocab_size, self._graphs = model, verifier_vocab_size, graphs
        self.cache = graphs.new_cache(model.config.decoder, model.dtype)

    def start(self, rows: Sequence[Row]) -> None:
        self._model.start(self.cache, [row.slot for row in rows], _sources(self._model, rows))

    def draft(self, rows: Sequence[Row]) -> PaddedDraft:
        cache, device, rules = self.cache, self._model.device, rows[0].request.rules
        # The rows' limits mask the excess, so one graph serves an output to its end.
        count = min(
            rows[0].request.settings.block_size or _GRAPH_CHAIN_LENGTH, rules.max_new_tokens
        )
        # The host never sees the drafts, so the accepted tokens are read again.
        unread = {row.slot: row.tokens[cache.lengths[row.slot] :] for row in rows}
        extent = cache.extent({slot: len(tokens) for slot, tokens in unread.items()}, spare=count)
        described = {
            slot: [cache.source_lengths[slot], len(own), *own, *[0] * (extent.sizes[0] - len(own))]
            for slot, own in unread.items()
        }
        inputs = [to_device(extent.rows(described), device)]
        inputs += RowTensors.of(rows_by_slot(extent, rows), count, self._graphs)
        settings = tensor_rules(rules, device), extent
        draft = PaddedDraft(*self._graphs.run(self._chains, settings, inputs, cache.stores))
        cache.lengths |= {row.slot: len(row.tokens) for row in rows}
        return draft.select([row.slot for row in rows])

    def _chains(
        self, rules: TensorRules, extent: Extent, described: Tensor, *tensors: Tensor
    ) -> PaddedDraft:
        """A row of `described` is the source's length, a number of unread tokens, and those."""
        model, rows, tokens = self._model, RowTensors(*tensors), described[:, 2:]
        (source_lengths, unread), lengths = described[:, :2].unbind(1), rows.sizes[:, 0]
        slots, histories = torch.arange(len(tokens), device=tokens.device), rows.histories
        steps = []
        for forced in rows.forced.unbind(1):
            inputs = Pass.chains(extent, lengths - unread, source_lengths)
            known = tokens.clamp(max=model.config.decoder.vocab_size - 1)
            states = inputs.layout.pad(model.run_pass(self.cache, inputs, known))[slots, unread - 1]
            logits = _resized(model.logits(states), self._verifier_vocab_size)
            steps.append(rules.scores(logits, histories, lengths, forced).softmax(1).max(dim=1))
            tokens = steps[-1].indices[:, None]
            if rules.reads_history:
                histories = histories.scatter(1, lengths[:, None], tokens)
            lengths, unread = lengths + 1, torch.ones_like(unread)
            extent = extent._replace(sizes=(1,) * len(tokens))
        confidence, drafted = (torch.stack(each, dim=1) for each in zip(*steps, strict=True))
        return PaddedDraft.chains(drafted, confidence)


def _sources(model: EncoderDecoder, rows: Sequence[Row]) -> list[list[int]]:
    encoder = model.config.encoder
    return [_within(r.request.source[: encoder.max_positions], encoder.vocab_size) for r in rows]


def _resized(logits: Tensor, vocab_size: int) -> Tensor:
    return F.pad(logits, (0, vocab_size - logits.shape[1]), value=-math.inf)


def _within(tokens: list[int], vocab_size: int) -> list[int]:
    """Models with one tokenizer may still pad their tables to different sizes."""
    return [min(token, vocab_size - 1) for token in tokens]
