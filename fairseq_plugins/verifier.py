"""Turn the verifier that fairseq has loaded into a Generator."""

from typing import Any

from fairseq.models.bart import BARTModel
from fairseq.models.transformer import TransformerModel, TransformerModelBase
from torch import Tensor

from specdec.api import Generator
from specdec.errors import SpecDecError
from specdec.loaders.fairseq.checkpoint import FairseqCheckpoint, check_dictionary_sizes
from specdec.loaders.fairseq.data_bin import Dictionary
from specdec.loaders.fairseq.stored import StoredModel, current_weights
from specdec.options import Options

_NAME = "the model in --path"
# Subclasses are refused, as they may compute something else.
_VERIFIERS = (TransformerModel, TransformerModelBase, BARTModel)
_SHARED_SETTINGS = (
    "activation_fn",
    "cross_self_attention",
    "max_source_positions",
    "max_target_positions",
    "no_scale_embedding",
    "no_token_positional_embeddings",
)


def take_over(
    model: Any, dictionaries: tuple[Dictionary, Dictionary], drafter: str, options: Options
) -> Generator:
    """Move the weights into our model, and empty fairseq's, so that memory holds one copy."""
    stored, weight = _as_stored(model), next(model.parameters())
    checkpoint = FairseqCheckpoint(stored, dictionaries)
    generator = Generator.open(checkpoint, drafter, weight.device, str(weight.dtype))
    generator.check(options)
    generator.load_weights()
    stored.weights.clear()
    model.to("meta")
    return generator


def _as_stored(model: Any) -> StoredModel:
    """Read the live model, so that `--model-overrides`, `--fp16` and `--cpu` all count."""
    if type(model) not in _VERIFIERS:
        raise SpecDecError(
            f"{_NAME} is a {type(model).__name__}; of fairseq's models, the supported ones are "
            "the Transformers and BART"
        )
    settings = {name: getattr(model.cfg, name) for name in _SHARED_SETTINGS}
    settings |= {"arch": "transformer", "activation_fn": str(settings["activation_fn"])}
    for stack in ("encoder", "decoder"):
        layer = getattr(model, stack).layers[0]
        settings[f"{stack}_attention_heads"] = layer.self_attn.num_heads
        settings[f"{stack}_normalize_before"] = layer.normalize_before
    return StoredModel(_NAME, settings, current_weights(model.state_dict()))


def check_sizes_on_loading(model: Any, dictionaries: tuple[Dictionary, Dictionary]) -> None:
    """Refuse the wrong dictionaries in one line. fairseq would list every mismatched tensor."""

    def check(module: Any, weights: dict[str, Tensor], *rest: Any) -> None:
        check_dictionary_sizes(StoredModel(_NAME, {}, weights), dictionaries)

    if type(model) in _VERIFIERS:
        model.register_load_state_dict_pre_hook(check)
