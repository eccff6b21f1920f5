"""The few settings in which the model families differ."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class StackConfig:
    """The encoder, or the decoder."""

    vocab_size: int
    layers: int
    heads: int
    head_width: int
    feed_forward_width: int
    # The longest sequence it can read, or None if there is no such limit.
    max_positions: int | None = None
    # Whether each sublayer's input is normalised, and not its output.
    pre_norm: bool = False
    final_norm: bool = False

    def __post_init__(self) -> None:
        sizes = (self.vocab_size, self.layers, self.heads, self.head_width, self.feed_forward_width)
        if min(sizes) < 1 or (self.max_positions is not None and self.max_positions < 1):
            raise ValueError(f"sizes must be positive: {self}")

    @property
    def cached_values(self) -> int:
        """How many numbers a KV cache holds for one token."""
        return 2 * self.layers * self.heads * self.head_width


@dataclass(frozen=True)
class RelativePositions:
    """T5's attention bias: distances fall into buckets, the same one from `max_distance` on."""

    buckets: int
    max_distance: int
    # Whether each layer has a table of its own, as in umT5.
    by_layer: bool = False

    def __post_init__(self) -> None:
        # The nearest distances have a bucket each, and the other buckets share the rest.
        if not 2 <= self.buckets // 2 < self.max_distance:
            raise ValueError(
                f"{self.buckets} relative attention buckets do not fit a max_distance of "
                f"{self.max_distance}"
            )


@dataclass(frozen=True)
class AbsolutePositions:
    """A table of position vectors, learned or sinusoidal."""

    # Models that come from fairseq give their pad token no position.
    unpositioned_token: int | None = None


@dataclass(frozen=True)
class ModelConfig:
    width: int
    encoder: StackConfig
    decoder: StackConfig
    positions: AbsolutePositions | RelativePositions
    activation: str
    # Whether attention scores are divided by the root of the head width.
    scaled_attention: bool = True
    gated: bool = False
    bias: bool = True
    norm: Literal["layer", "rms"] = "layer"
    norm_epsilon: float = 1e-5
    embedding_norm: bool = False
    embedding_scale: float = 1.0
    output_scale: float = 1.0
    output_bias: bool = False
    # In training only.
    dropout: float = 0.0
    attention_dropout: float = 0.0
    activation_dropout: float = 0.0

    @property
    def layer_weights(self) -> int:
        """About how many weights the decoder's layers use in a pass."""
        per_layer = 6 * self.width + 2 * self.decoder.feed_forward_width
        return self.decoder.layers * self.width * per_layer

    @property
    def output_weights(self) -> int:
        return self.width * self.decoder.vocab_size
