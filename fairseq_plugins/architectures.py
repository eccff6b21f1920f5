"""The independent Spec-Drafter's `--arch` names, and the defaults that each gives to its flags."""

from argparse import Namespace
from functools import partial
from pathlib import Path
from typing import Any

from fairseq.models import register_model_architecture

from fairseq_plugins.model import (
    SIZES,
    fill_defaults,
    keep_the_most_tokens_per_pass,
    restored_checkpoint,
)
from specdec.drafters.independent.checkpoint import RELEASED_BLOCK_SIZE
from specdec.loaders.fairseq.checkpoint import check_is_verifier
from specdec.loaders.fairseq.stored import AUTHORS_ARCHITECTURES, StoredModel
from specdec.loaders.fairseq.transformer import table_sizes, transformer_config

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
    if not hasattr(args, "_name"):
        fill_defaults(args, _of_restored_drafter(architecture, args))
    if verifier := getattr(args, "init_encoder_from", None):
        if any(getattr(args, f"encoder_{size}", None) is None for size in SIZES):
            fill_defaults(args, _of_verifier(Path(verifier)))
    else:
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
    names |= {f"decoder_{size}" for size in SIZES}
    return {name: value for name, value in restored.settings.items() if name in names}


def _of_verifier(path: Path) -> dict[str, int]:
    verifier = StoredModel.read(path)
    check_is_verifier(verifier)
    config = transformer_config(verifier, table_sizes(verifier))
    sizes = (config.width, config.encoder.feed_forward_width, config.encoder.heads)
    return {f"encoder_{name}": size for name, size in zip(SIZES, sizes, strict=True)}


def _authors_sizes(architecture: str, args: Namespace) -> dict[str, int]:
    """The sizes in which the SpecDec authors' decoder does not follow the encoder's flags."""
    if architecture != "block":
        return {"decoder_attention_heads": 8} if architecture in AUTHORS_ARCHITECTURES else {}
    width = getattr(args, "encoder_embed_dim", None) or ARCHITECTURES["block"]["encoder_embed_dim"]
    sizes = {"ffn_embed_dim": 4 * width, "attention_heads": max(width // _HEAD_WIDTH, 1)}
    return {f"{stack}_{name}": size for stack in _STACKS for name, size in sizes.items()}


for _name in ARCHITECTURES:
    register_model_architecture("spec_drafter", _name)(partial(_fill_in, _name))
