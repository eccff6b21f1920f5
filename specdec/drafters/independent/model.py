"""The independent Spec-Drafter (Xia et al. 2023): a non-autoregressive encoder-decoder.

The decoder reads the accepted tokens and then one mask for each token to draft. Every mask is a
query of its own, and attention runs both ways, so nothing can be cached between passes.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from specdec.model.attention import Mask
from specdec.model.blocks import Ragged
from specdec.model.config import ModelConfig
from specdec.model.layers import project_sources
from specdec.model.transformer import Stack

# fairseq's `<unk>`. Its embedding is a mask's input if there is no soft copy and no anchor.
MASK_TOKEN = 3


@dataclass(frozen=True)
class SpecDrafterConfig:
    model: ModelConfig
    # How many masks it is trained to fill.
    block_size: int
    # Whether a mask's input is a soft copy of the source's embeddings.
    copies_source: bool
    # Whether a mask's input includes its anchor: the last unmasked token, and the distance to it.
    anchors_masks: bool = False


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


class SpecDrafter(nn.Module):
    def __init__(self, config: SpecDrafterConfig) -> None:
        super().__init__()
        self.config = config
        width = config.model.width
        self.encoder = Stack(config.model, is_decoder=False)
        self.decoder = Stack(config.model, is_decoder=True)
        self.copy_query = nn.Linear(width, width, bias=False) if config.copies_source else None
        self.distances = nn.Embedding(config.block_size, width) if config.anchors_masks else None
        self.output = nn.Linear(width, config.model.decoder.vocab_size, bias=False)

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
        states = self.encoder.runner.bidirectional(self._dropped(positioned), layout)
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
        return self.decoder.runner.bidirectional(self._dropped(inputs), layout, source, positions)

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
        return masks.where(masked[:, None], embeddings) + positions, positions

    def _anchors(self, embeddings: Tensor, masked: Tensor, columns: Tensor) -> Tensor:
        """[tokens, width]: the row's last unmasked embedding, plus an embedding of its distance."""
        assert self.distances is not None
        indices = torch.arange(len(masked), device=self.device)
        last = indices.masked_fill(masked, -1).cummax(dim=0).values
        distance = (indices - last).minimum(columns + 1)
        anchors = embeddings[last] * (distance <= columns)[:, None]
        return anchors + self.distances((distance - 1).clamp(min=0)) * self.decoder.embedding_scale

    def _dropped(self, states: Tensor) -> Tensor:
        return F.dropout(states, self.config.model.dropout, self.training)
