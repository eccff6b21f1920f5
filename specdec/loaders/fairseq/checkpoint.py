"""A fairseq Transformer or BART as a verifier, or as a smaller model that drafts for one."""

import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from specdec.decoding.logit_rules import LogitRules
from specdec.errors import SpecDecError, out_of_memory_advice
from specdec.loaders.fairseq.dictionary import BOS, EOS, PAD, Dictionary
from specdec.loaders.fairseq.stored import StoredModel
from specdec.loaders.fairseq.subwords import Gpt2, Spaces, SubwordNmt
from specdec.loaders.fairseq.text_files import TextFileFinder
from specdec.loaders.fairseq.tokenizer import FairseqTokenizer, Moses
from specdec.loaders.fairseq.transformer import TransformerWeights, table_sizes, transformer_config
from specdec.model.backend import Backend
from specdec.model.build import WeightReader, build_encoder_decoder
from specdec.model.transformer import EncoderDecoder
from specdec.options import BeamSettings, TextFiles

# The default of fairseq-generate's `--max-len-b`, which does not count the forced EOS.
_DEFAULT_MAX_LENGTH = 200
# These tasks add language tokens to sources and outputs, in ways that only fairseq knows.
_MULTILINGUAL_TASK = re.compile("multi|from_pretrained_bart")


class FairseqCheckpoint:
    """Uses the logit rules of `fairseq-generate --beam 1`. `open` also finds its subword model."""

    def __init__(self, stored: StoredModel, dictionaries: tuple[Dictionary, Dictionary]) -> None:
        check_is_verifier(stored)
        check_dictionary_sizes(stored, dictionaries)
        self.name, self._stored, self._dictionaries = stored.name, stored, dictionaries
        self.config = transformer_config(stored, (len(dictionaries[0]), len(dictionaries[1])))
        assert self.config.encoder.max_positions
        assert self.config.decoder.max_positions
        self.max_source_tokens = self.config.encoder.max_positions
        self.rules = LogitRules(
            start_token=EOS,
            eos_tokens=(EOS,),
            max_new_tokens=min(_DEFAULT_MAX_LENGTH + 1, self.config.decoder.max_positions),
            min_new_tokens=1,
            forced_last_token=EOS,
            suppress_tokens=(PAD,),
        )
        self.unapplied_settings: list[str] = []
        # fairseq also stops as soon as it has as many finished outputs as beams.
        self.beam_defaults = BeamSettings(early_stopping=True)
        self.languages = _languages(stored.settings, dictionaries)
        self.tokenizer = FairseqTokenizer(self.name, dictionaries, Spaces())
        self._files = [Path(self.name)]

    @classmethod
    def open(cls, path: Path, named: TextFiles) -> "FairseqCheckpoint":
        stored = StoredModel.read(path)
        check_is_verifier(stored)
        if _MULTILINGUAL_TASK.search(task := str(stored.settings.get("task"))):
            raise SpecDecError(
                f"{path} is a multilingual model (task {task}), which is unsupported"
            )
        finder = TextFileFinder(path, stored.settings, named)
        dictionaries = finder.dictionaries()
        checkpoint = cls(stored, dictionaries)

        subwords = finder.subwords(dictionaries[0])
        usual = "moses" if isinstance(subwords, SubwordNmt) else None
        stated = None if named.bpe_model == "none" else stored.settings.get("tokenizer")
        uses_moses = (named.tokenizer or stated or usual) == "moses"
        moses = Moses(checkpoint.languages, stored.settings) if uses_moses else None
        # fairseq's hub interface to BART adds BOS to raw text, so we do too.
        adds_bos = stored.arch.startswith("bart") and isinstance(subwords, Gpt2)
        checkpoint.tokenizer = FairseqTokenizer(str(path), dictionaries, subwords, moses, adds_bos)
        checkpoint.rules = replace(checkpoint.rules, forced_first_token=BOS if adds_bos else None)
        checkpoint._files += subwords.files
        return checkpoint

    def dictionaries(self) -> tuple[Dictionary, Dictionary]:
        return self._dictionaries

    def files(self) -> list[Path]:
        return self._files

    def weights(self) -> WeightReader:
        return TransformerWeights(self._stored, self.config)

    def load_model(self, backend: Backend) -> EncoderDecoder:
        weights = self.weights()
        with out_of_memory_advice(f"{self.name} does not fit; 16-bit weights halve it"):
            return build_encoder_decoder(self.config, weights, backend)


def cannot_verify(drafter: str) -> SpecDecError:
    return SpecDecError(
        f"{drafter} is a Spec-Drafter, which cannot verify: pass it as --drafter, and the model "
        "that it drafts for in its place"
    )


def check_is_verifier(stored: StoredModel) -> None:
    if stored.is_spec_drafter:
        raise cannot_verify(stored.name)
    if not re.match("transformer(?!_lm)|m?bart", stored.arch):
        raise SpecDecError(
            f"{stored.name} has the architecture {stored.arch!r}; of fairseq's, the supported "
            "ones are the Transformers and BART"
        )


def check_dictionary_sizes(
    stored: StoredModel, dictionaries: tuple[Dictionary, Dictionary]
) -> None:
    spare_rows = (0, 1) if "bart" in stored.arch else (0,)  # for `<mask>`
    sides = zip(("source", "target"), table_sizes(stored), dictionaries, strict=True)
    for side, rows, dictionary in sides:
        if rows - len(dictionary) not in spare_rows:
            raise SpecDecError(
                f"{stored.name} was trained with another dictionary: it has {rows} {side} tokens, "
                f"and {dictionary.path or f'the {side} dictionary'} has {len(dictionary)}"
            )


def _languages(
    settings: Mapping[str, Any], dictionaries: tuple[Dictionary, Dictionary]
) -> tuple[str, str] | None:
    source, target = settings.get("source_lang"), settings.get("target_lang")
    if source and target:
        return source, target
    names = [re.fullmatch(r"dict\.(.+)\.txt", d.path.name if d.path else "") for d in dictionaries]
    if names[0] and names[1] and names[0][1] != names[1][1]:
        return names[0][1], names[1][1]
    return None
