"""A run's settings. Each is a flag of `specdec train`, under the name that fairseq-train has."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from typing import Any

from specdec.errors import SpecDecError
from specdec.options import flag


def _setting(default: Any, about: str, kind: type = int, least: int = 1) -> Any:
    return field(default=default, metadata={"about": about, "kind": kind, "least": least})


def _rate(default: float | None, about: str, needs: str, holds: Callable[[float], bool]) -> Any:
    facts = {"about": about, "kind": float, "needs": needs, "holds": holds}
    return field(default=default, metadata=facts)


_SHARE = "above 0, and at most 1", lambda share: 0 < share <= 1
_NOT_NEGATIVE = "0 or more", lambda value: 0 <= value < math.inf


@dataclass(frozen=True, kw_only=True)
class _Checked:
    def __post_init__(self) -> None:
        for each in fields(self):
            value, facts = getattr(self, each.name), each.metadata
            if value is None or facts["kind"] is bool:
                continue
            if facts["kind"] is float and not facts["holds"](value):
                raise SpecDecError(f"{flag(each.name)} must be {facts['needs']}, not {value:g}")
            if facts["kind"] is int and not facts["least"] <= value < 2**31:
                raise SpecDecError(
                    f"{flag(each.name)} must be from {facts['least']} to {2**31 - 1}, not {value}"
                )


@dataclass(frozen=True, kw_only=True)
class Sizes(_Checked):
    """The sizes of a new drafter. None means that the verifier or the data decides."""

    block_size: int = _setting(8, "greatest depth of a draft")
    decoder_layers: int = _setting(2, "number of layers")
    decoder_attention_heads: int = _setting(4, "number of attention heads")
    decoder_embed_dim: int | None = _setting(
        None, "width (default: 192, or the verifier's if less)"
    )
    decoder_ffn_embed_dim: int | None = _setting(
        None, "feed-forward width (default: 3 x the width)"
    )
    draft_vocabulary: int = _setting(8192, "frequent tokens that it can draft, beside the source's")
    glosses: int = _setting(8, "size of each source token's lexical shortlist")
    bigrams: int | None = _setting(None, "rows of the table of bigrams; 0 for none", least=0)


@dataclass(frozen=True, kw_only=True)
class Settings(_Checked):
    """How to train. None means no limit, or that the data or the machine decides."""

    lr: float | None = _rate(None, "peak learning rate", "above 0", lambda lr: 0 < lr < math.inf)
    warmup_updates: int = _setting(20, "updates over which the rate rises", least=0)
    decay_share: float = _rate(0.7, "last share of the run, over which the rate falls", *_SHARE)
    weight_decay: float = _rate(0.2, "weight decay of the matrices", *_NOT_NEGATIVE)
    clip_norm: float = _rate(1.0, "largest norm of the gradients; 0 for any", *_NOT_NEGATIVE)
    dropout: float = _rate(0.0, "dropout", "0 or more, and below 1", lambda p: 0 <= p < 1)
    place_decay: float = _rate(0.6, "how often a depth is trained, over the one before", *_SHARE)
    state_loss: float = _rate(20.0, "weight of predicting the verifier's states", *_NOT_NEGATIVE)
    max_tokens: int | None = _setting(None, "tokens in a batch, on an example's longer side")
    max_sentences: int | None = _setting(None, "most examples in a batch")
    max_update: int | None = _setting(None, "stop after this many updates")
    max_epoch: int | None = _setting(None, "stop after this many epochs")
    save_interval_updates: int | None = _setting(None, "save this often, as well as every minute")
    seed: int = _setting(1, "for the first weights and the order of the data", least=0)
    cpu_bf16: bool | None = _setting(None, "compute in bfloat16 (default: where faster)", bool)
    amp: bool = _setting(False, "compute in float16 on a GPU", bool)
