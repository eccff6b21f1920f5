"""The independent Spec-Drafter as a fairseq model."""

from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from pathlib import Path
from typing import Any

from fairseq.models import BaseFairseqModel, register_model, register_model_architecture
from torch import Tensor

from specdec.drafters.independent.checkpoint import (
    FORMAT_VERSION,
    RELEASED_BLOCK_SIZE,
    config_from_flags,
)
from specdec.drafters.independent.model import SpecDrafter
from specdec.drafters.independent.training import (
    copy_authors_drafter,
    copy_stacks,
    initialize,
)
from specdec.errors import SpecDecError, failing_as
from specdec.loaders.fairseq.checkpoint import check_is_verifier
from specdec.loaders.fairseq.data_bin import Dictionary, digest
from specdec.loaders.fairseq.stored import (
    DIGEST_SETTING,
    PREFIX,
    VERSION_SETTING,
    StoredModel,
    current_weights,
)
from specdec.loaders.fairseq.transformer import table_sizes, transformer_config
from specdec.model.layers import ACTIVATIONS
from specdec.options import flag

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
ARCHITECTURES: dict[str, dict[str, Any]] = {
    "spec_drafter_6_6": _RELEASED,
    "spec_drafter_12_2": _RELEASED | {"encoder_layers": 12, "decoder_layers": 2},
    "spec_drafter_small": _RELEASED | _SMALL,
    # The SpecDec authors' name, with their defaults.
    "block": _RELEASED | {"src_embedding_copy": False, "apply_bert_init": False},
}
_SIZES = ("embed_dim", "ffn_embed_dim", "attention_heads")


@register_model("spec_drafter")
class FairseqSpecDrafter(BaseFairseqModel):
    def __init__(self, drafter: SpecDrafter) -> None:
        super().__init__()
        self.drafter = drafter
        self.updates = 0

    @staticmethod
    def add_args(parser: ArgumentParser) -> None:
        add = parser.add_argument
        add("--init-encoder-from", metavar="FILE", help="start from this verifier's encoder")
        add("--init-decoder", action="store_true", help="and from some of its decoder's layers")
        for stack in ("encoder", "decoder"):
            for size in ("layers", *_SIZES):
                add(flag(f"{stack}_{size}"), type=int, metavar="N")
            add(f"--{stack}-normalize-before", action="store_true", help="pre-norm layers")
            add(f"--{stack}-learned-pos", action="store_true", help="always on")
        for kind in ("dropout", "attention_dropout", "activation_dropout"):
            add(flag(kind), type=float, metavar="P")
        add("--activation-fn", choices=ACTIVATIONS)
        add("--scale-embedding", action="store_true", help="by the root of the width")
        add("--src-embedding-copy", action="store_true", help="masks are soft copies of the source")
        add("--anchor-masks", action="store_true", help="masks hold the last token before them")
        add("--apply-bert-init", action="store_true", help="draw the first weights as BERT does")
        add("--share-all-embeddings", action="store_true", help="on where the dictionaries agree")
        add("--share-decoder-input-output-embed", action="store_true", help="always on")

    @classmethod
    def build_model(cls, args: Namespace, task: Any) -> "FairseqSpecDrafter":
        source, target = task_dictionaries(task)
        if not hasattr(task, "has_a_drafter"):
            raise SpecDecError("a Spec-Drafter needs --task specdec")
        if args.decoder_embed_dim != args.encoder_embed_dim:
            raise SpecDecError("--encoder-embed-dim and --decoder-embed-dim must be equal")
        if getattr(args, "share_all_embeddings", False) and source.symbols != target.symbols:
            raise SpecDecError("--share-all-embeddings needs a joined dictionary")
        with failing_as("these flags describe no drafter", ValueError):
            config = config_from_flags(vars(args), (len(source), len(target)))
        drafter = SpecDrafter(config)
        drafter.output.weight = drafter.decoder.embedding.weight
        if source.symbols == target.symbols:
            drafter.encoder.embedding = drafter.decoder.embedding
        initialize(drafter, like_bert=args.apply_bert_init)
        # fairseq saves `args` with the weights.
        setattr(args, VERSION_SETTING, FORMAT_VERSION)
        setattr(args, DIGEST_SETTING, digest([source, target]))
        return cls(drafter)

    def forward(self, run: Callable[[SpecDrafter], Any]) -> Any:
        """A step takes several passes, and DistributedDataParallel must see them as one call."""
        return run(self.drafter)

    def start_from_verifier(self, args: Namespace) -> None:
        path, decoder_too = vars(args).get("init_encoder_from"), vars(args).get("init_decoder")
        if decoder_too and not path:
            raise SpecDecError("--init-decoder needs --init-encoder-from")
        if path:
            stacks = ("encoder", "decoder") if decoder_too else ("encoder",)
            copy_stacks(self.drafter, StoredModel.read(Path(path)), stacks)

    def upgrade_state_dict(self, weights: dict[str, Tensor]) -> None:
        """`--restore-file` may name the authors' drafter, or a checkpoint with just an encoder."""
        if any(key.startswith(PREFIX) for key in weights):
            return
        stored = StoredModel("--restore-file", {}, current_weights(weights))
        if "decoder.copy_attn.weight" in weights:
            copy_authors_drafter(self.drafter, stored)
        else:
            copy_stacks(self.drafter, stored, ["encoder"])
        weights.clear()
        weights.update(self.state_dict())

    def set_num_updates(self, updates: int) -> None:
        self.updates = updates

    def max_positions(self) -> tuple[int | None, int | None]:
        config = self.drafter.config.model
        return config.encoder.max_positions, config.decoder.max_positions


def task_dictionaries(task: Any) -> tuple[Dictionary, Dictionary]:
    source, target = task.source_dictionary, task.target_dictionary
    return Dictionary(list(source.symbols)), Dictionary(list(target.symbols))


def _encoder_sizes(args: Namespace) -> dict[str, int]:
    """The encoder sizes of the verifier in `--init-encoder-from`, if there is one."""
    if not (path := getattr(args, "init_encoder_from", None)):
        return {}
    verifier = StoredModel.read(Path(path))
    check_is_verifier(verifier)
    config = transformer_config(verifier, table_sizes(verifier))
    sizes = (config.width, config.encoder.feed_forward_width, config.encoder.heads)
    return {f"encoder_{name}": size for name, size in zip(_SIZES, sizes, strict=True)}


def _defaults(settings: dict[str, Any]) -> Callable[[Namespace], None]:
    def fill_in(args: Namespace) -> None:
        def default(name: str, value: Any) -> None:
            if getattr(args, name, None) is None:
                setattr(args, name, value)

        unset = [size for size in _SIZES if getattr(args, f"encoder_{size}", None) is None]
        inherited = _encoder_sizes(args) if unset else {}
        for name, value in (settings | inherited).items():
            default(name, value)
        for size in _SIZES:
            default(f"decoder_{size}", getattr(args, f"encoder_{size}"))
        keep_the_most_tokens_per_pass(args)

    return fill_in


def keep_the_most_tokens_per_pass(args: Namespace) -> None:
    if getattr(args, "best_checkpoint_metric", None) == "tokens_per_pass":
        args.maximize_best_checkpoint_metric = True


for _name, _settings in ARCHITECTURES.items():
    register_model_architecture("spec_drafter", _name)(_defaults(_settings))
