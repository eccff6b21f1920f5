"""The few settings in which the model families differ."""

from dataclasses import astuple, dataclass
from typing import Literal


@dataclass(frozen=True)
class StackConfig:
    """The size of the encoder or of the decoder."""

    vocab_size: int
    layers: int
    heads: int
    head_width: int
    feed_forward_width: int

    def __post_init__(self) -> None:
        if min(astuple(self)) < 1:
            raise ValueError(f"sizes must be positive: {self}")


@dataclass(frozen=True)
class RelativePositions:
    """T5's attention bias: distances fall into buckets, the same one from `max_distance` on."""

    buckets: int
    max_distance: int


@dataclass(frozen=True)
class AbsolutePositions:
    """A table of `count` position vectors, learned or sinusoidal."""

    count: int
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
    # Pre-norm stacks normalise each sublayer's input, and their own output once at the end.
    pre_norm: bool = False
    embedding_norm: bool = False
    embedding_scale: float = 1.0
    output_scale: float = 1.0
    output_bias: bool = False

    @property
    def max_positions(self) -> int | None:
        """The longest sequence either stack can read, or None if there is no such limit."""
        return self.positions.count if isinstance(self.positions, AbsolutePositions) else None
