"""Open a Hugging Face checkpoint, and map its weights onto our model.

Opening reads only the settings and the tokenizer. The weights are read when the model is loaded.
"""

import logging
import re
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import torch
from torch import Tensor

from specdec.errors import SpecDecError, failing_as, first_line, option, out_of_memory_advice
from specdec.hardware import release_freed_memory
from specdec.loaders.adapter import AdaptedWeights
from specdec.loaders.fairseq.checkpoint import cannot_verify
from specdec.loaders.fairseq.data_bin import Dictionary
from specdec.loaders.families import FAMILIES, IN_STACK, Family
from specdec.loaders.generation import (
    beam_defaults,
    checkpoint_rules,
    sampling_settings,
    unapplied_settings,
)
from specdec.loaders.hub import DRAFTER_FORMAT
from specdec.loaders.origins import InFiles, InMemory
from specdec.loaders.tasks import Tasks
from specdec.loaders.tensors import WeightFiles, refuse_unread
from specdec.loaders.tokenizer import Tokenizer
from specdec.model.backend import Backend
from specdec.model.build import build_encoder_decoder
from specdec.model.config import ModelConfig
from specdec.model.layers import ACTIVATIONS
from specdec.model.transformer import EncoderDecoder

logger = logging.getLogger(__name__)

# T5's relative positions set no limit, but attention takes quadratic time and memory.
_RELATIVE_SOURCE_LIMIT = 4096
_SPECIAL_TOKENS = ("bos_token_id", "eos_token_id", "decoder_start_token_id")
# Tied tables are saved once, under any of these names.
_TIED_TABLES = [
    "shared.weight",
    "decoder.embed_tokens.weight",
    "encoder.embed_tokens.weight",
    "lm_head.weight",
    "decoder.output_projection.weight",
]
# Tensors that published checkpoints carry, and that transformers does not generate with either.
_UNUSED = re.compile(
    r"(model\.)?("
    # fairseq's bookkeeping, and a cache of the sinusoids.
    r"(en|de)coder\.(version|embed_positions\.(_float_tensor|weights))"
    # The encoder's and the decoder's tables override the shared table.
    r"|shared\.weight"
    # The first T5 files have this bias, which the model never had.
    r"|decoder\.block\.0\.layer\.1\.EncDecAttention\.relative_attention_bias\.weight"
    # The value head of reinforcement learning with TRL.
    r"|v_head\.summary\.(weight|bias)"
    r")"
)


class Checkpoint:
    # A Hugging Face checkpoint has no fixed language pair: its tokenizer takes language codes.
    languages: tuple[str, str] | None = None

    def __init__(self, origin: InFiles | InMemory) -> None:
        self.origin, self.name = origin, origin.name
        name, stored_config = origin.name, origin.stored_config
        self._family = _family(name, stored_config)
        is_untied = stored_config.get("tie_word_embeddings") is False
        self._has_own_output_table = is_untied and not self._family.may_tie_decoder_alone
        # transformers now saves T5 v1.1 and mT5 as tied, though their two tables differ.
        is_t5_v1_1 = stored_config.get("scale_decoder_outputs") is False
        self._is_tied = not (is_untied or is_t5_v1_1 or stored_config["model_type"] == "mt5")
        with failing_as(f"the config.json of {name} is damaged", Exception):
            their_config = origin.config()
            self.config = self._family.configure(their_config)
        if self.config.activation not in ACTIVATIONS:
            raise SpecDecError(
                f"{name} uses the activation {self.config.activation!r}; "
                f"the supported ones are {', '.join(ACTIVATIONS)}"
            )

        special = {key: getattr(their_config, key, None) for key in _SPECIAL_TOKENS}
        settings = {key: token for key, token in special.items() if token is not None}
        settings |= origin.generation_settings()
        try:
            self.rules = checkpoint_rules(settings, self.config)
            self.beam_defaults = beam_defaults(settings)
        except (SpecDecError, TypeError, ValueError) as error:
            cause = first_line(error)  # the file's keys are spelled like Python's keywords
            raise SpecDecError(f"{name} has a bad generation setting: {cause}") from error
        self.unapplied_settings = unapplied_settings(settings)
        self.sampling_settings = sampling_settings(settings)
        self.max_source_tokens = self.config.encoder.max_positions or _RELATIVE_SOURCE_LIMIT
        self.tokenizer = Tokenizer(origin.tokenizer(), self.config.encoder.vocab_size)
        self.tasks = Tasks.from_config(name, stored_config, *self.tokenizer.languages())

    def dictionaries(self) -> tuple[Dictionary, Dictionary]:
        source, target = self.tokenizer.vocabularies()
        sizes = self.config.encoder.vocab_size, self.config.decoder.vocab_size
        first = Dictionary.with_ids(source, sizes[0])
        is_shared = target is None and sizes[0] == sizes[1]
        return first, first if is_shared else Dictionary.with_ids(target or source, sizes[1])

    def files(self) -> list[Path]:
        return self.origin.files()

    def weights(self, copies: bool = True) -> "CheckpointWeights":
        files = self.origin.tensors(copies)
        return CheckpointWeights(
            self.name, files, self._family, self.config, self._has_own_output_table
        )

    def load_model(self, backend: Backend) -> EncoderDecoder:
        weights = self.weights(copies=False)  # building the model copies what it keeps
        if self._is_tied and not weights.ignores_stored_output and weights.has_two_tables():
            logger.warning(
                "the config.json of %s ties its output layer to its embeddings, but it holds "
                "another lm_head.weight, which is used",
                self.name,
            )
        with out_of_memory_advice(
            f"{self.name} does not fit; a 16-bit {option('dtype')} halves it"
        ):
            model = build_encoder_decoder(self.config, weights, backend)
        weights.check_all_read()
        return model


@dataclass
class CheckpointWeights:
    """A `WeightReader` that finds our parameters in a Hugging Face checkpoint."""

    name: str
    files: WeightFiles | AdaptedWeights
    family: Family
    config: ModelConfig
    has_own_output_table: bool

    def __post_init__(self) -> None:
        # A tied table is the largest tensor, and is asked for up to three times.
        self._read_table = lru_cache(maxsize=1)(self.files.read)
        for stack, size in (("encoder", self.config.encoder), ("decoder", self.config.decoder)):
            [norm] = self.family.names(self.config, stack)["self_attention_norm"]
            if self._find(f"{norm.format(layer=size.layers)}.weight"):
                raise SpecDecError(
                    f"the weights of {self.name} do not fit its config.json: "
                    f"they have more than {size.layers} {stack} layers"
                )

    def __call__(self, parameter: str, shape: torch.Size) -> Tensor:
        tensor = self._lookup(parameter, shape)
        if parameter == "output.weight":
            # This is the table's last use, and packing it is the peak of a load's memory.
            self._read_table.cache_clear()
            release_freed_memory()
        if tensor.shape != shape or not tensor.is_floating_point():
            raise SpecDecError(
                f"the weights of {self.name} do not fit its config.json: {parameter} is "
                f"{tensor.dtype} {list(tensor.shape)}, where floats of {list(shape)} are needed"
            )
        return tensor

    @property
    def ignores_stored_output(self) -> bool:
        return self.family.may_store_stale_output and not self.has_own_output_table

    def check_all_read(self) -> None:
        stale = self._find(self.family.output) if self.ignores_stored_output else None
        unread = self.files.unread() - {stale}
        refuse_unread(self.name, (key for key in unread if not _UNUSED.fullmatch(key)))

    def has_two_tables(self) -> bool:
        """Whether the stored output layer differs from the decoder's embeddings."""
        output = self._find(self.family.output)
        table = self._find("decoder.embed_tokens.weight", "shared.weight")
        return bool(output and table and not self._read(output).equal(self._read(table)))

    def _lookup(self, parameter: str, shape: torch.Size) -> Tensor:
        if parameter == "output.weight" and self.ignores_stored_output:
            return self._lookup("decoder.embedding.weight", shape)
        if parameter == "output.weight":
            tied = [] if self.has_own_output_table else _TIED_TABLES
            return self._read(self.family.output, *tied)
        if parameter == "output.bias":
            stored = self._find("final_logits_bias")
            return self.files.read(stored).flatten() if stored else torch.zeros(shape)
        match = IN_STACK.fullmatch(parameter)
        assert match
        stack, layer, module, kind = match.groups()
        if module == "embedding":
            own = [self.family.output] * (stack == "decoder" and self.family.may_tie_decoder_alone)
            return self._read(f"{stack}.embed_tokens.weight", *own, *_TIED_TABLES)
        templates = self.family.names(self.config, stack)[module]
        keys = [f"{template.format(layer=layer)}.{kind}" for template in templates]
        if module == "positions":
            return self._positions(keys[0], shape)
        parts = [self._read(key) for key in keys]
        if any(part.shape != parts[0].shape for part in parts):
            raise SpecDecError(f"the weights of {self.name} are damaged near {keys[0]}")
        return torch.cat(parts) if len(parts) > 1 else parts[0]

    def _positions(self, key: str, shape: torch.Size) -> Tensor:
        offset, sinusoids = self.family.position_offset, self.family.sinusoids
        if sinusoids and not self._find(key):
            return sinusoids(shape[0] + offset, shape[1])[offset:]
        return self._read(key)[offset : offset + shape[0] if self.family.grows_positions else None]

    def _find(self, *keys: str) -> str | None:
        """The first of these keys that is stored. A bare BartModel saves no `model.` prefix."""
        spellings = (prefix + key for key in keys for prefix in ("model.", ""))
        return next((key for key in spellings if key in self.files), None)

    def _read(self, *keys: str) -> Tensor:
        if (key := self._find(*keys)) is None:
            raise SpecDecError(f"the weights of {self.name} are incomplete: {keys[0]} is missing")
        is_table = key.removeprefix("model.") in _TIED_TABLES
        return self._read_table(key) if is_table else self.files.read(key)


def _family(name: str, config: dict) -> Family:
    if config.get("format") == DRAFTER_FORMAT:
        raise cannot_verify(name)
    if config.get("quantization_config"):
        raise SpecDecError(f"{name} is quantised: give the checkpoint that it was made from")
    model_type = str(config.get("model_type"))
    if model_type not in FAMILIES:
        supported = ", ".join(family.title for family in FAMILIES.values())
        raise SpecDecError(
            f"{name} has the architecture {model_type!r}; the supported ones are {supported}"
        )
    return FAMILIES[model_type]
