"""The independent Spec-Drafter (Xia et al. 2023): a non-autoregressive encoder-decoder.

The decoder reads the accepted tokens and then one mask for each token to draft. Every mask is a
query of its own. In the paper attention runs both ways, so nothing can be cached between passes.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from specdec.model.attention import GivenMask, Mask
from specdec.model.blocks import Ragged
from specdec.model.config import ModelConfig, RelativePositions
from specdec.model.layers import Context, RelativeBias, Stream, add_norm, project_sources
from specdec.model.runners import Source, TorchRunner
from specdec.model.transformer import Stack

# fairseq's `<unk>`. Its embedding is a mask's input if there is no soft copy and no anchor.
MASK_TOKEN = 3
# An attention bias that hides a key, and fits float16.
_HIDDEN = -30_000.0


@dataclass(frozen=True)
class SpecDrafterConfig:
    model: ModelConfig
    # How many masks it is trained to fill.
    block_size: int
    # Whether a mask's input is a soft copy of the source's embeddings.
    copies_source: bool
    # Whether a mask's input includes its anchor: the last unmasked token, and the distance to it.
    anchors_masks: bool = False
    # Whether the decoder is an autoregressive one whose unknown inputs are anchored masks. No
    # position sees a later one, and "a b" with two masks reads "start a b b", not "a b b b".
    is_causal: bool = False
    # The encoder's relative attention bias, if the layers are T5's.
    relative: RelativePositions | None = None
    # All of fairseq-train's settings, for a subclass that has flags of its own.
    flags: Mapping[str, Any] = field(default_factory=dict, compare=False, repr=False)


@dataclass(frozen=True)
class EncodedSources:
    """Everything that the decoder reads from its sources, padded, with one row for each source."""

    lengths: list[int]
    # [layers, rows, 2, heads, longest, head_width]: cross-attention's keys and values.
    attended: Tensor
    # [rows, 2, longest, width]: the soft copy's keys and values.
    copied: Tensor

    def select(self, rows: Sequence[int]) -> "EncodedSources":
        lengths = [self.lengths[row] for row in rows]
        index = torch.tensor(rows, device=self.copied.device)
        return EncodedSources(
            lengths,
            self.attended[..., : max(lengths), :].index_select(1, index),
            self.copied[..., : max(lengths), :].index_select(0, index),
        )


class _TrainingRunner:
    """Reads the stack's layers and relative bias on each call, as training changes them."""

    def __init__(self, stack: Stack) -> None:
        self._stack = stack

    def bidirectional(self, *given: Any, **named: Any) -> Tensor:
        stack = self._stack
        runner = TorchRunner(stack.layers, stack.final_norm, stack.bias_by_offset())
        return runner.bidirectional(*given, **named)


class _CausalStack(Stack):
    """Every backend adds a relative bias, so that is what hides later positions."""

    def __init__(self, config: ModelConfig, is_decoder: bool) -> None:
        super().__init__(config, is_decoder)
        self.heads = config.decoder.heads

    def bias_by_offset(self) -> Tensor:
        bias = super().bias_by_offset()
        if bias is None:
            assert self.positions
            bias = self.positions.weight.new_zeros(1, self.heads, 3)
        reach = bias.shape[2] // 2
        return F.pad(bias[..., : reach + 1], (0, reach), value=_HIDDEN)


class SpecDrafter(nn.Module):
    """A subclass may add or replace modules, and override `encode`, `decode` and `logits`."""

    def __init__(self, config: SpecDrafterConfig) -> None:
        super().__init__()
        self.config = config
        width = config.model.width
        self.encoder = Stack(config.model, is_decoder=False)
        self.decoder = (_CausalStack if config.is_causal else Stack)(config.model, is_decoder=True)
        self.copy_query = nn.Linear(width, width, bias=False) if config.copies_source else None
        self.distances = nn.Embedding(config.block_size, width) if config.anchors_masks else None
        self.start = nn.Embedding(1, width) if config.is_causal else None
        self.output = nn.Linear(width, config.model.decoder.vocab_size, config.model.output_bias)
        if relative := config.relative:
            self.encoder.relative_bias = RelativeBias(relative, config.model.encoder, causal=False)
            # The first half of the buckets is that of T5's decoder, and the rest looks ahead.
            both_ways = replace(relative, buckets=2 * relative.buckets)
            self.decoder.relative_bias = RelativeBias(both_ways, config.model.decoder, causal=False)
        for stack in (self.encoder, self.decoder):
            stack.runner = _TrainingRunner(stack)

    @property
    def device(self) -> torch.device:
        return self.decoder.embedding.weight.device

    @property
    def max_positions(self) -> int:
        """The longest decoder input, counting both the prefix and its masks."""
        assert self.config.model.decoder.max_positions
        return self.config.model.decoder.max_positions

    def mask_count(self, history: Sequence[int]) -> int:
        """How many masks follow an output, which is given with its start token."""
        return max(min(self.config.block_size, self.max_positions - (len(history) - 1)), 0)

    def encode(self, tokens: Tensor, lengths: list[int]) -> EncodedSources:
        """`tokens` holds the sources end to end, [sum(lengths)]."""
        layout = Ragged(lengths, self.device)
        memories, copied = self.memories(tokens, layout)
        attended = torch.stack([layout.pad(memory).movedim(1, 3) for memory in memories])
        return EncodedSources(lengths, attended, layout.pad(copied).transpose(1, 2))

    def memories(self, tokens: Tensor, layout: Ragged) -> tuple[list[Tensor], Tensor]:
        """Keys and values: each layer's, as from `project_sources`, and the soft copy's.

        The soft copy's are [tokens, 2, width].
        """
        assert self.encoder.positions is not None
        embeddings = self.encoder.embedding(tokens) * self.encoder.embedding_scale
        positioned = embeddings + self.encoder.positions(layout.columns)
        copied = torch.stack([positioned, embeddings], dim=1)
        # The runner may overwrite its input, so that is copied first.
        inputs = self._dropped(self.encoder.embedding_norm(positioned))
        states = self.encoder.runner.bidirectional(inputs, layout)
        return list(project_sources(self.decoder.layers, states)), copied

    def decode(
        self, sources: EncodedSources, tokens: Tensor, masked: Tensor, lengths: list[int]
    ) -> Tensor:
        """Each row's accepted tokens and masks, end to end -> their states, [sum(lengths), width].

        tokens, masked: [sum(lengths)]. A masked token's id is not looked at.
        """
        layout = Ragged(lengths, self.device)
        source = sources.attended, Ragged(sources.lengths, self.device)
        inputs, positions = self.embed(tokens, masked, layout, sources.copied, source[1])
        return self.run_decoder(inputs, positions, layout, source)

    def run_decoder(
        self, inputs: Tensor, positions: Tensor, layout: Ragged, source: Source
    ) -> Tensor:
        """From the results of `embed` to the states, [tokens, width]."""
        inputs = self._dropped(self.decoder.embedding_norm(inputs))
        # An autoregressive decoder adds positions only once.
        again = None if self.config.is_causal else positions
        return self.decoder.runner.bidirectional(inputs, layout, source, again)

    def decode_blocks(
        self, sources: EncodedSources, targets: Tensor, anchors: Tensor, depths: Tensor
    ) -> Tensor:
        """For training a causal drafter: the states of many blocks that share their prefixes.

        targets: [rows, longest]. anchors, depths: [rows, masks], how many tokens come before a
        mask's block, and the mask's place in it. A first mask reads what a known token's position
        does, so a row's first masks serve as its prefixes too. Returns [rows * masks, width].
        """
        decoder, layout = self.decoder, Ragged([depths.shape[1]] * len(depths), self.device)
        assert self.start is not None
        assert self.distances is not None
        assert decoder.positions is not None
        before = decoder.embedding(targets.gather(1, (anchors - 1).clamp(min=0)))
        inputs = before.where(anchors[..., None] > 0, self.start.weight) + self.distances(depths)
        columns = anchors + depths
        positions = decoder.positions(columns.clamp(max=self.max_positions - 1))
        inputs = inputs * decoder.embedding_scale + positions

        by_offset = decoder.bias_by_offset()
        assert by_offset is not None
        reach = by_offset.shape[2] // 2
        offsets = (columns[:, None] - columns[..., None]).clamp(-reach, reach) + reach
        is_prefix = (depths[:, None] == 0) & (anchors[:, None] < anchors[..., None])
        is_seen = is_prefix | (anchors[:, None] == anchors[..., None])
        # The last offset is a hidden one. Without a relative bias, all heads have the same.
        offsets = offsets.masked_fill(~is_seen, 2 * reach)
        tables = by_offset if self.config.relative else by_offset[:, :1]
        masks = [GivenMask(layout, F.embedding(offsets, each.T).movedim(3, 1)) for each in tables]

        source_mask = Mask(layout, Ragged(sources.lengths, self.device).lengths)
        stream: Stream = self._dropped(decoder.embedding_norm(inputs.flatten(0, 1))), None
        for index, layer in enumerate(decoder.layers):
            context = Context(masks[index % len(masks)], None, sources.attended, source_mask)
            stream = layer.forward(stream, context, index)
        return add_norm(*stream, decoder.final_norm)[1]

    def logits(self, states: Tensor) -> Tensor:
        """[tokens, width] -> [tokens, vocabulary]."""
        scale = self.config.model.output_scale
        return self.output(states if scale == 1 else states * scale)

    def embed(
        self, tokens: Tensor, masked: Tensor, layout: Ragged, copied: Tensor, sources: Ragged
    ) -> tuple[Tensor, Tensor]:
        """The first layer's inputs, and the positions that are in them: [tokens, width] each."""
        assert self.decoder.positions is not None
        positions = self.decoder.positions(layout.columns)
        embeddings = self.decoder.embedding(tokens.masked_fill(masked, MASK_TOKEN))
        masks = embeddings = embeddings * self.decoder.embedding_scale
        if self.copy_query is not None:
            queries = layout.pad(self.copy_query(positions))[:, None]
            keys, values = copied.split(1, dim=1)
            bias = Mask(layout, sources.lengths).bias(0, copied.shape[2], copied.dtype)
            copies = F.scaled_dot_product_attention(queries, keys, values, bias, scale=1.0)
            masks = layout.unpad(copies[:, 0])
        if self.distances is not None:
            anchors = self._anchors(embeddings, masked, layout.columns)
            masks = anchors if self.copy_query is None else masks + anchors
            embeddings = anchors if self.config.is_causal else embeddings
        return masks.where(masked[:, None], embeddings) + positions, positions

    def _anchors(self, embeddings: Tensor, masked: Tensor, columns: Tensor) -> Tensor:
        """[tokens, width]: the last unmasked embedding before each token, plus its distance's."""
        assert self.distances is not None
        scale, indices = self.decoder.embedding_scale, torch.arange(len(masked), device=self.device)
        last = F.pad(indices.masked_fill(masked, -1).cummax(dim=0).values[:-1], (1, 0), value=-1)
        distance = (indices - last).minimum(columns + 1)
        start = 0.0 if self.start is None else self.start.weight * scale
        anchors = embeddings[last].where((distance <= columns)[:, None], start)
        # Only padding is further from its anchor than a block is long.
        return (
            anchors + self.distances((distance - 1).clamp(max=self.config.block_size - 1)) * scale
        )

    def _dropped(self, states: Tensor) -> Tensor:
        return F.dropout(states, self.config.model.dropout, self.training)
