"""The independent Spec-Drafter's `--arch` names, and the defaults that each gives to its flags."""

from argparse import Namespace
from collections.abc import Callable
from functools import partial
from typing import Any

from fairseq.models import register_model_architecture

from fairseq_plugins.model import (
    SIZES,
    fill_defaults,
    keep_the_most_tokens_per_pass,
    restored_checkpoint,
)
from specdec.drafters.independent.checkpoint import DESIGN_SETTING, RELEASED_BLOCK_SIZE
from specdec.drafters.independent.starting import Pretrained
from specdec.loaders.fairseq.stored import AUTHORS_ARCHITECTURES

_RELEASED = {
    "block_size": RELEASED_BLOCK_SIZE,
    "encoder_layers": 6,
    "decoder_layers": 6,
    "encoder_embed_dim": 512,
    "encoder_ffn_embed_dim": 2048,
    "encoder_attention_heads": 8,
    "encoder_normalize_before": False,
    "decoder_normalize_before": False,
    "scale_embedding": False,
    "activation_fn": "gelu",
    "src_embedding_copy": True,
    "anchor_masks": False,
    "causal_masks": False,
    "apply_bert_init": True,
    "dropout": 0.1,
    "attention_dropout": 0.0,
    "activation_dropout": 0.0,
}
# These settings learn quickly in a short run, starting from a pre-norm verifier's weights.
_SMALL = {
    "block_size": 8,
    "encoder_layers": 3,
    "decoder_layers": 2,
    "encoder_embed_dim": 128,
    "encoder_ffn_embed_dim": 384,
    "encoder_attention_heads": 4,
    "encoder_normalize_before": True,
    "decoder_normalize_before": True,
    "scale_embedding": True,
    "activation_fn": "relu",
    "src_embedding_copy": False,
    "anchor_masks": True,
    "apply_bert_init": False,
}
_AUTHORS = _RELEASED | {
    "activation_fn": "relu",
    "src_embedding_copy": False,
    "apply_bert_init": False,
}
ARCHITECTURES: dict[str, dict[str, Any]] = {
    "spec_drafter_6_6": _RELEASED,
    "spec_drafter_12_2": _RELEASED | {"encoder_layers": 12, "decoder_layers": 2},
    "spec_drafter_small": _RELEASED | _SMALL,
    "spec_drafter_causal": _RELEASED | _SMALL | {"causal_masks": True, "dropout": 0.0},
    # The SpecDec authors' names.
    "block": _AUTHORS,
    "block_base": _AUTHORS,
    "block_6e6d512": _AUTHORS,
}
_STACKS = ("encoder", "decoder")
_HEAD_WIDTH = 64


def _fill_in(architecture: str, args: Namespace) -> None:
    """A flag that was not given gets the first value that any of these sources has for it."""
    # fairseq calls this for a checkpoint's flags too, which have a `_name`. The files that those
    # flags name may be gone, so they must not be read.
    start = getattr(args, "init_encoder_from", None)
    if not hasattr(args, "_name"):
        if restored := _of_restored_drafter(getattr(args, "arch", architecture), args):
            fill_defaults(args, restored)
        elif start:
            fill_defaults(args, _of_pretrained(start, getattr(args, "init_decoder", False)))
    if not start:
        fill_defaults(args, _authors_sizes(architecture, args))
    fill_defaults(args, ARCHITECTURES[architecture])
    fill_defaults(args, {f"decoder_{size}": getattr(args, f"encoder_{size}") for size in SIZES})
    keep_the_most_tokens_per_pass(args)


def _of_restored_drafter(architecture: str, args: Namespace) -> dict[str, Any]:
    """A run goes on with the model that it began with, even if the defaults have changed since."""
    restored = restored_checkpoint(args)
    if not (restored and restored.is_spec_drafter and restored.arch == architecture):
        return {}
    names = {name for name in _RELEASED if "dropout" not in name}
    names |= {f"decoder_{size}" for size in SIZES} | {DESIGN_SETTING}
    return {name: value for name, value in restored.settings.items() if name in names}


def _of_pretrained(name: str, decoder_too: bool) -> dict[str, Any]:
    """The layers in which a model's weights compute what they were trained to."""
    pretrained = Pretrained.open(name)
    config, defaults = pretrained.config, dict[str, Any]()
    for stack in _STACKS if decoder_too else _STACKS[:1]:
        own = getattr(config, stack)
        sizes = (config.width, own.feed_forward_width, own.heads)
        defaults |= {f"{stack}_{kind}": size for kind, size in zip(SIZES, sizes, strict=True)}
    return defaults | {
        "encoder_normalize_before": config.encoder.pre_norm,
        "decoder_normalize_before": config.decoder.pre_norm,
        "activation_fn": config.activation,
        "scale_embedding": config.embedding_scale != 1,
        DESIGN_SETTING: pretrained.design().to_json(),
    }


def _authors_sizes(architecture: str, args: Namespace) -> dict[str, int]:
    """The sizes in which the SpecDec authors' decoder does not follow the encoder's flags."""
    if architecture != "block":
        return {"decoder_attention_heads": 8} if architecture in AUTHORS_ARCHITECTURES else {}
    width = getattr(args, "encoder_embed_dim", None) or ARCHITECTURES["block"]["encoder_embed_dim"]
    sizes = {"ffn_embed_dim": 4 * width, "attention_heads": max(width // _HEAD_WIDTH, 1)}
    return {f"{stack}_{name}": size for stack in _STACKS for name, size in sizes.items()}


def _registered(name: str) -> Callable[[Namespace], None]:
    return register_model_architecture("spec_drafter", name)(partial(_fill_in, name))


# An architecture of one's own sets its defaults, and then calls one of these.
spec_drafter_6_6 = _registered("spec_drafter_6_6")
spec_drafter_12_2 = _registered("spec_drafter_12_2")
spec_drafter_small = _registered("spec_drafter_small")
spec_drafter_causal = _registered("spec_drafter_causal")
for _name in AUTHORS_ARCHITECTURES:
    _registered(_name)
