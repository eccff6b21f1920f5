"""A Spec-Drafter's checkpoint: ours, or one in the `block` format of the SpecDec authors."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any

import torch
from torch import Tensor

from specdec.drafters.independent.model import SpecDrafter, SpecDrafterConfig
from specdec.errors import SpecDecError, check_format, failing_as, out_of_memory_advice
from specdec.loaders.fairseq.stored import PREFIX, VERSION_SETTING, StoredModel
from specdec.loaders.fairseq.transformer import TransformerWeights, table_sizes, transformer_config
from specdec.loaders.tensors import refuse_unread
from specdec.model.backend import Backend
from specdec.model.build import build_model
from specdec.model.config import AbsolutePositions, ModelConfig, RelativePositions, StackConfig

FORMAT_VERSION = 1
RELEASED_BLOCK_SIZE = 25
# Optional settings: a `LayerDesign` as JSON, and the name of a subclass of `SpecDrafter`.
DESIGN_SETTING, CLASS_SETTING = "layer_design", "drafter_class"
_FROM_MODEL_CONFIG = (
    *("scaled_attention", "gated", "bias", "norm", "norm_epsilon"),
    *("embedding_norm", "output_scale", "output_bias"),
)


@dataclass(frozen=True)
class LayerDesign:
    """What a drafter takes from the model that it starts from, and no flag can set."""

    # Fields of `ModelConfig`.
    model: dict[str, Any]
    # None if the heads share the width out among them.
    head_width: int | None = None
    # The fields of `RelativePositions`.
    relative: dict[str, Any] | None = None
    ties_output: bool = True

    @classmethod
    def of(cls, config: ModelConfig, ties_output: bool) -> "LayerDesign":
        heads, head_width = config.encoder.heads, config.encoder.head_width
        is_relative = isinstance(config.positions, RelativePositions)
        return cls(
            {name: getattr(config, name) for name in _FROM_MODEL_CONFIG},
            None if heads * head_width == config.width else head_width,
            asdict(config.positions) if is_relative else None,
            ties_output,
        )

    @classmethod
    def from_flags(cls, flags: Mapping[str, Any]) -> "LayerDesign":
        stored = flags.get(DESIGN_SETTING)
        return cls(**json.loads(stored)) if stored else cls({})

    def to_json(self) -> str:
        return json.dumps(asdict(self))


def config_from_flags(flags: Mapping[str, Any], vocab_sizes: tuple[int, int]) -> SpecDrafterConfig:
    """The model that these flags of fairseq-train describe."""
    width, design = flags["encoder_embed_dim"], LayerDesign.from_flags(flags)

    def stack(name: str, side: str, vocab_size: int) -> StackConfig:
        heads, pre_norm = flags[f"{name}_attention_heads"], flags[f"{name}_normalize_before"]
        if heads < 1 or (width % heads and not design.head_width):
            raise ValueError(f"a width of {width} cannot have {heads} heads")
        head_width = design.head_width or width // heads
        sizes = (flags[f"{name}_layers"], heads, head_width, flags[f"{name}_ffn_embed_dim"])
        positions = flags[f"max_{side}_positions"]
        return StackConfig(vocab_size, *sizes, positions, pre_norm=pre_norm, final_norm=pre_norm)

    model = ModelConfig(
        width=width,
        encoder=stack("encoder", "source", vocab_sizes[0]),
        decoder=stack("decoder", "target", vocab_sizes[1]),
        positions=AbsolutePositions(),
        activation=flags["activation_fn"],
        embedding_scale=width**0.5 if flags["scale_embedding"] else 1.0,
        dropout=flags["dropout"],
        attention_dropout=flags["attention_dropout"],
        activation_dropout=flags["activation_dropout"],
        **design.model,
    )
    is_causal = bool(flags.get("causal_masks"))
    if is_causal and flags["src_embedding_copy"]:
        raise ValueError("causal masks cannot be soft copies of the source")
    return SpecDrafterConfig(
        model,
        flags["block_size"],
        copies_source=flags["src_embedding_copy"],
        anchors_masks=flags["anchor_masks"] or is_causal,
        is_causal=is_causal,
        relative=RelativePositions(**design.relative) if design.relative else None,
        flags=flags,
    )


def class_name(network: type[SpecDrafter]) -> str:
    return f"{network.__module__}.{network.__qualname__}"


def _imported_class(stored: StoredModel) -> type[SpecDrafter]:
    """The class that was trained. A checkpoint must not run code, so nothing is imported here."""
    if (name := stored.settings.get(CLASS_SETTING)) is None:
        return SpecDrafter
    if found := [each for each in _subclasses(SpecDrafter) if class_name(each) == name]:
        return found[-1]
    raise SpecDecError(
        f"{stored.name} was trained as a {name}, which is not imported: give fairseq the "
        "--user-dir that it was trained with, or in Python import that class first"
    )


def _subclasses(network: type[SpecDrafter]) -> Iterator[type[SpecDrafter]]:
    for each in network.__subclasses__():
        yield each
        yield from _subclasses(each)


class _OwnWeights:
    """A `WeightReader` for a checkpoint in our format."""

    def __init__(self, stored: StoredModel) -> None:
        self._stored, self._unread = stored, set(stored.weights)

    def __call__(self, parameter: str, shape: torch.Size) -> Tensor:
        stored, key = self._stored, PREFIX + parameter
        if stored.shape(key) != shape:
            raise SpecDecError(f"the weights of {stored.name} do not fit its settings: {parameter}")
        self._unread.discard(key)
        return stored.detached(stored.tensor(key))

    def check_all_read(self) -> None:
        refuse_unread(self._stored.name, self._unread)


class SpecDrafterCheckpoint:
    def __init__(self, stored: StoredModel) -> None:
        self.name, self._stored = stored.name, stored
        self.network = _imported_class(stored)
        self.read: TransformerWeights | _OwnWeights
        if VERSION_SETTING in stored.settings:
            self.config, self.read = self._own_config(), _OwnWeights(stored)
        else:
            self.config = self._authors_config()
            self.read = TransformerWeights(stored, self.config.model)

    def load_model(self, backend: Backend) -> SpecDrafter:
        with out_of_memory_advice(f"the drafter {self.name} does not fit beside its verifier"):
            if self.network is SpecDrafter:
                model = build_model(lambda: SpecDrafter(self.config), self.read, backend)
            else:
                model = self._load_as_trained(backend.device)
        self.read.check_all_read()
        return model

    def _load_as_trained(self, device: torch.device) -> SpecDrafter:
        """With plain float32 modules, as packed weights and the C code would bypass a subclass."""
        with torch.random.fork_rng(devices=[]):
            model = self.network(self.config)
        shapes = {name: tensor.shape for name, tensor in model.state_dict().items()}
        model.load_state_dict({name: self.read(name, shape) for name, shape in shapes.items()})
        return model.requires_grad_(False).to(device).eval()

    def _own_config(self) -> SpecDrafterConfig:
        check_format(self.name, "drafter", self._stored.settings[VERSION_SETTING], FORMAT_VERSION)
        source, target = (
            self._stored.shape(f"{PREFIX}{stack}.embedding.weight")[0]
            for stack in ("encoder", "decoder")
        )
        with failing_as(
            f"the settings of {self.name} are damaged", KeyError, TypeError, ValueError
        ):
            return config_from_flags(self._stored.settings, (source, target))

    def _authors_config(self) -> SpecDrafterConfig:
        model = transformer_config(self._stored, table_sizes(self._stored))
        if model.embedding_norm:
            raise SpecDecError(f"{self.name} has --layernorm-embedding, which a drafter cannot")
        return SpecDrafterConfig(
            # The authors' model does not scale its embeddings, whatever its settings say.
            replace(model, embedding_scale=1.0),
            self._stored.settings.get("block_size", RELEASED_BLOCK_SIZE),
            copies_source="decoder.copy_attn.weight" in self._stored.weights,
        )
