"""The independent Spec-Drafter as a fairseq model, and what all drafter models share."""

from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from fairseq.models import BaseFairseqModel, register_model
from torch import Tensor

from specdec.drafters.independent.checkpoint import (
    CLASS_SETTING,
    FORMAT_VERSION,
    LayerDesign,
    class_name,
    config_from_flags,
)
from specdec.drafters.independent.model import SpecDrafter
from specdec.drafters.independent.starting import (
    Pretrained,
    check_encoder,
    copy_authors_drafter,
    copy_encoder,
    initialize,
    start_from,
)
from specdec.errors import SpecDecError, failing_as
from specdec.loaders.fairseq.data_bin import Dictionary, digest
from specdec.loaders.fairseq.stored import (
    DIGEST_SETTING,
    PREFIX,
    VERSION_SETTING,
    StoredModel,
    current_weights,
)
from specdec.model.layers import ACTIVATIONS
from specdec.options import flag
from specdec.training.checkpoints import LAST_CHECKPOINT

SIZES = ("embed_dim", "ffn_embed_dim", "attention_heads")
# These change what a model computes, but not the shapes of its weights.
SHAPELESS_SETTINGS = (
    "encoder_attention_heads",
    "decoder_attention_heads",
    "activation_fn",
    "scale_embedding",
)


class DrafterModel(BaseFairseqModel):
    """Any drafter, as fairseq trains it."""

    def __init__(self, drafter: Any) -> None:
        super().__init__()
        self.drafter = drafter

    @staticmethod
    def check_task(task: Any) -> None:
        if not hasattr(task, "has_a_drafter"):
            raise SpecDecError("a Spec-Drafter needs --task specdec")

    def check_decodable(self, args: Namespace) -> None:
        """Refuse, before training, a model that would be decoded as another network."""
        if not type(self.drafter).__module__.startswith("specdec."):
            raise SpecDecError(
                f"--arch {args.arch} has a {type(self.drafter).__name__}, which would be decoded "
                "as the stock network: only the independent drafter can be subclassed"
            )

    def forward(self, step: Callable[[Any], Any]) -> Any:
        """Run the criterion's whole step, as DistributedDataParallel must see one call."""
        return step(self)


@register_model("spec_drafter")
class FairseqSpecDrafter(DrafterModel):
    # A subclass may name a subclass of the network, which then decodes too.
    network: type[SpecDrafter] = SpecDrafter

    def __init__(self, drafter: SpecDrafter) -> None:
        super().__init__(drafter)
        self.updates = 0
        # Training may start from a verifier's checkpoint, and then takes only its encoder.
        self._restores_a_drafter = True

    @staticmethod
    def add_args(parser: ArgumentParser) -> None:
        add = parser.add_argument
        add("--init-encoder-from", metavar="MODEL", help="start from this model's encoder")
        add("--init-decoder", action="store_true", help="and from some of its decoder's layers")
        add("--freeze-encoder", action="store_true", help="train neither it nor its embeddings")
        for stack in ("encoder", "decoder"):
            for size in ("layers", *SIZES):
                add(flag(f"{stack}_{size}"), type=int, metavar="N")
            add(f"--{stack}-normalize-before", action="store_true", help="pre-norm layers")
            add(f"--{stack}-learned-pos", action="store_true", help="always on")
        for kind in ("dropout", "attention_dropout", "activation_dropout"):
            add(flag(kind), type=float, metavar="P")
        add("--activation-fn", choices=ACTIVATIONS)
        add("--scale-embedding", action="store_true", help="by the root of the width")
        add("--src-embedding-copy", action="store_true", help="masks are soft copies of the source")
        add("--anchor-masks", action="store_true", help="masks hold the last token before them")
        add("--causal-masks", action="store_true", help="the same, and none sees a later one")
        add("--apply-bert-init", action="store_true", help="draw the first weights as BERT does")
        add("--share-all-embeddings", action="store_true", help="on where the dictionaries agree")
        add("--share-decoder-input-output-embed", action="store_true", help="always on")

    @classmethod
    def build_model(cls, args: Namespace, task: Any) -> "FairseqSpecDrafter":
        source, target = task_dictionaries(task)
        cls.check_task(task)
        if not hasattr(args, "decoder_embed_dim"):
            raise SpecDecError(
                f"the function of --arch {args.arch} must end by calling a stock one, such as "
                "fairseq_plugins.spec_drafter_small(args)"
            )
        if args.decoder_embed_dim != args.encoder_embed_dim:
            raise SpecDecError("--encoder-embed-dim and --decoder-embed-dim must be equal")
        if getattr(args, "share_all_embeddings", False) and source.symbols != target.symbols:
            raise SpecDecError("--share-all-embeddings needs a joined dictionary")
        own_digest = digest([source, target])
        if getattr(args, DIGEST_SETTING, own_digest) != own_digest:
            raise SpecDecError(f"{task.cfg.data} has other dictionaries than the drafter")
        with failing_as("these flags describe no drafter", ValueError):
            config = config_from_flags(vars(args), (len(source), len(target)))
        drafter = cls.network(config)
        if LayerDesign.from_flags(vars(args)).ties_output:
            drafter.output.weight = drafter.decoder.embedding.weight
        if source.symbols == target.symbols:
            drafter.encoder.embedding = drafter.decoder.embedding
        initialize(drafter, like_bert=args.apply_bert_init)
        if getattr(args, "freeze_encoder", False):
            drafter.encoder.requires_grad_(False)
        # fairseq saves `args` with the weights.
        setattr(args, VERSION_SETTING, FORMAT_VERSION)
        setattr(args, DIGEST_SETTING, own_digest)
        return cls(drafter)

    def check_decodable(self, args: Namespace) -> None:
        network = type(self.drafter)
        if network is not SpecDrafter:
            setattr(args, CLASS_SETTING, class_name(network))
        with torch.random.fork_rng(devices=[]):
            rebuilt = DrafterModel(network(self.drafter.config))
        if _structure(rebuilt) != (own := _structure(self)):
            name, _ = min(own ^ _structure(rebuilt))
            raise SpecDecError(
                f"decoding would not have {name} as --arch {args.arch} builds it: make that change "
                "in a subclass of SpecDrafter, and name the subclass as the model's `network`"
            )

    def check_restored(self, restored: StoredModel | None, args: Namespace) -> None:
        """Refuse a drafter whose weights would load, and then give other logits."""
        self._restores_a_drafter = bool(restored and restored.is_spec_drafter)
        if not restored:
            return
        if not restored.is_spec_drafter:
            check_encoder(self.drafter, restored)
            return
        for name in SHAPELESS_SETTINGS:
            given = getattr(args, name)
            if (stored := restored.settings.get(name, given)) != given:
                raise SpecDecError(
                    f"{restored.name} was trained with {flag(name)} set to {stored}, not {given}"
                )

    def start_from_verifier(self, args: Namespace, task: Any) -> None:
        path, decoder_too = vars(args).get("init_encoder_from"), vars(args).get("init_decoder")
        if decoder_too and not path:
            raise SpecDecError("--init-decoder needs --init-encoder-from")
        if not path or self._restores_a_drafter:
            return
        pretrained = Pretrained.open(path)
        if not pretrained.has_vocabulary(task_dictionaries(task)):
            raise SpecDecError(
                f"the drafter cannot start from {path}, which has another vocabulary than the "
                "data: name the model that `specdec distill` ran, or one with its tokenizer"
            )
        start_from(self.drafter, pretrained, bool(decoder_too))

    def upgrade_state_dict(self, weights: dict[str, Tensor]) -> None:
        """`--restore-file` may name the authors' drafter, or a checkpoint with just an encoder."""
        if any(key.startswith(PREFIX) for key in weights):
            return
        stored = StoredModel("--restore-file", {}, current_weights(weights))
        has_decoder = any(key.startswith("decoder.layers.") for key in weights)
        if (self._restores_a_drafter and has_decoder) or "decoder.copy_attn.weight" in weights:
            copy_authors_drafter(self.drafter, stored)
        else:
            copy_encoder(self.drafter, stored)
        weights.clear()
        weights.update(self.state_dict())

    def set_num_updates(self, updates: int) -> None:
        self.updates = updates

    def max_positions(self) -> tuple[int | None, int | None]:
        config = self.drafter.config.model
        return config.encoder.max_positions, config.decoder.max_positions


def _structure(model: DrafterModel) -> set[tuple[str, str]]:
    """The class of each module, and the shape of each tensor, with their names."""
    modules = model.named_modules(remove_duplicate=False)
    classes = {(name, str(type(module))) for name, module in modules if name}
    return classes | {(name, str(tensor.shape)) for name, tensor in model.state_dict().items()}


def task_dictionaries(task: Any) -> tuple[Dictionary, Dictionary]:
    source, target = task.source_dictionary, task.target_dictionary
    return Dictionary(list(source.symbols)), Dictionary(list(target.symbols))


def restored_checkpoint(args: Namespace) -> StoredModel | None:
    """The checkpoint that fairseq-train will load into the model, if there is one."""
    flags = vars(args)
    paths = [flags.get("restore_file")]
    if paths == [LAST_CHECKPOINT]:
        last = Path(args.save_dir, LAST_CHECKPOINT)
        paths = [last, flags.get("continue_once"), flags.get("finetune_from_model")]
    path = next((Path(path) for path in paths if path and Path(path).is_file()), None)
    return StoredModel.read(path) if path else None


def check_restored_shapes(model: BaseFairseqModel, restored: StoredModel | None) -> None:
    """Refuse a restored drafter of other sizes. fairseq would list every tensor in a traceback."""
    if not (restored and any(key.startswith(PREFIX) for key in restored.weights)):
        return
    own, stored = (
        {key: list(tensor.shape) for key, tensor in weights.items()}
        for weights in (model.state_dict(), restored.weights)
    )
    if key := next((key for key in own | stored if own.get(key) != stored.get(key)), None):
        raise SpecDecError(
            f"{restored.name} does not fit these flags: its {key} is {stored.get(key, 'absent')}, "
            f"and theirs {own.get(key, 'absent')}. Give the --arch, sizes, --block-size, "
            "--max-source-positions and --max-target-positions that it was trained with"
        )


def fill_defaults(args: Namespace, defaults: Mapping[str, Any]) -> None:
    """Set the flags that have no value yet."""
    for name, value in defaults.items():
        if getattr(args, name, None) is None:
            setattr(args, name, value)


def keep_the_most_tokens_per_pass(args: Namespace) -> None:
    if getattr(args, "best_checkpoint_metric", None) == "tokens_per_pass":
        args.maximize_best_checkpoint_metric = True
