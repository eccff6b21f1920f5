"""A fairseq Transformer or BART, with the dictionaries and subword model found beside it."""

import os
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from specdec.decoding.logit_rules import LogitRules
from specdec.errors import SpecDecError, option, out_of_memory_advice
from specdec.loaders.fairseq.data_bin import BOS, EOS, PAD, Dictionary, language_pairs
from specdec.loaders.fairseq.stored import StoredModel
from specdec.loaders.fairseq.tokenizer import (
    FairseqTokenizer,
    Gpt2,
    Moses,
    Spaces,
    SubwordNmt,
    Subwords,
    read_subwords,
)
from specdec.loaders.fairseq.transformer import TransformerWeights, table_sizes, transformer_config
from specdec.loaders.tasks import Tasks
from specdec.model.backend import Backend
from specdec.model.build import build_encoder_decoder
from specdec.model.transformer import EncoderDecoder
from specdec.options import BeamSettings, TextFiles

# The default of fairseq-generate's `--max-len-b`, which does not count the forced EOS.
_DEFAULT_MAX_LENGTH = 200
# These tasks add language tokens to sources and outputs, in ways that only fairseq knows.
_MULTILINGUAL_TASK = re.compile("multi|from_pretrained_bart")
_LANGUAGE_CODE = re.compile(r"(?!src|tgt|trg)[a-z]{2,3}(?:[-_]\w+)?")
# The usual file names for each kind of subword model.
_SUBWORD_FILES = {
    "sentencepiece": ("sentencepiece*.model", "*.model", "*.spm"),
    "subword-nmt": ("bpecodes", "code", "codes", "*.codes", "codes.*", "bpe.[0-9]*"),
    "GPT-2": ("vocab.bpe",),
}
_SUBWORD_SETTINGS = ("sentencepiece_model", "sentencepiece_vocab", "bpe_codes", "gpt2_vocab_bpe")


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
        self.rules = default_rules(self.config.decoder.max_positions)
        self.unapplied_settings: list[str] = []
        self.sampling_settings: dict[str, Any] = {}
        # fairseq also stops as soon as it has as many finished outputs as beams.
        self.beam_defaults = BeamSettings(early_stopping=True)
        self.languages = _languages(stored.settings, dictionaries)
        # A summarizer's "languages" are names such as source and target, which are not codes.
        pair = [[code] for code in self.languages or () if _LANGUAGE_CODE.fullmatch(code)]
        self.tasks = Tasks(self.name, pair[0], pair[1]) if len(pair) == 2 else Tasks(self.name)
        self.tokenizer = FairseqTokenizer(dictionaries, Spaces())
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
        moses = Moses(checkpoint.languages, dictionaries, stored.settings) if uses_moses else None
        # fairseq's hub interface to BART adds BOS to raw text, so we do too.
        adds_bos = stored.arch.startswith("bart") and isinstance(subwords, Gpt2)
        checkpoint.tokenizer = FairseqTokenizer(dictionaries, subwords, moses, adds_bos)
        checkpoint.rules = replace(checkpoint.rules, forced_first_token=BOS if adds_bos else None)
        checkpoint._files += subwords.files
        return checkpoint

    def dictionaries(self) -> tuple[Dictionary, Dictionary]:
        return self._dictionaries

    def files(self) -> list[Path]:
        return self._files

    def weights(self) -> TransformerWeights:
        return TransformerWeights(self._stored, self.config)

    def load_model(self, backend: Backend) -> EncoderDecoder:
        weights = self.weights()
        with out_of_memory_advice(f"{self.name} does not fit; 16-bit weights halve it"):
            model = build_encoder_decoder(self.config, weights, backend)
        weights.check_all_read()
        return model


def default_rules(positions: int) -> LogitRules:
    """The logit rules of `fairseq-generate`, for a decoder with this many positions."""
    return LogitRules(
        start_token=EOS,
        eos_tokens=(EOS,),
        max_new_tokens=min(_DEFAULT_MAX_LENGTH + 1, positions),
        min_new_tokens=1,
        forced_last_token=EOS,
        suppress_tokens=(PAD,),
    )


def cannot_verify(drafter: str) -> SpecDecError:
    return SpecDecError(
        f"{drafter} is a Spec-Drafter, which cannot verify: pass it as {option('drafter')}, and "
        "the model that it drafts for in its place"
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


class TextFileFinder:
    """Tries the files named by flags, then the checkpoint's folder, then its training data's."""

    def __init__(self, checkpoint: Path, settings: Mapping[str, Any], named: TextFiles) -> None:
        self._checkpoint, self._settings, self._named = checkpoint, settings, named
        data = settings.get("data") or ""
        trained_on = str(data[0] if isinstance(data, list) else data).split(os.pathsep)[0]
        folders = [Path(named.source_dict).parent] if named.source_dict else []
        folders += [checkpoint.parent, *([Path(trained_on)] if trained_on else [])]
        self._folders = [folder for folder in folders if os.path.isdir(folder)]

    def dictionaries(self) -> tuple[Dictionary, Dictionary]:
        if self._named.source_dict:
            target = self._named.target_dict or self._named.source_dict
            return Dictionary.read(Path(self._named.source_dict)), Dictionary.read(Path(target))
        for folder in self._folders:
            if found := dictionaries_in(folder, self._settings):
                return found
        raise SpecDecError(
            f"the dictionaries of {self._checkpoint} are not beside it, or it does not say which "
            f"is the source's: name them with {option('source_dict')} and {option('target_dict')}"
        )

    def subwords(self, dictionary: Dictionary) -> Subwords:
        if self._named.bpe_model == "none":
            return Spaces()
        if self._named.bpe_model:
            return read_subwords(Path(self._named.bpe_model))
        if (kind := _subword_kind(dictionary)) is None:
            return Spaces()
        for folder in self._folders:
            for pattern in _SUBWORD_FILES[kind]:
                if len(found := sorted(folder.glob(pattern))) == 1:
                    return read_subwords(found[0])
        for stated in map(self._settings.get, _SUBWORD_SETTINGS):
            if isinstance(stated, str) and os.path.isfile(stated):
                return read_subwords(Path(stated))
        raise SpecDecError(
            f"{self._checkpoint} needs its {kind} model, and there is not exactly one beside it: "
            f"name it with {option('bpe_model')}, or pass {option('bpe_model')} none for text that "
            "is split already"
        )


def dictionaries_in(
    folder: Path, settings: Mapping[str, Any]
) -> tuple[Dictionary, Dictionary] | None:
    """The source and target dictionaries in the folder, or None if missing or ambiguous."""
    stated = (settings.get("source_lang"), settings.get("target_lang"))
    # A checkpoint stores no languages if fairseq-train inferred them from the data's file names.
    pairs = [stated] if all(stated) else language_pairs(folder)
    if len(pairs) == 1:
        source, target = (folder / f"dict.{language}.txt" for language in pairs[0])
        if source.is_file() and target.is_file():
            return Dictionary.read(source), Dictionary.read(target)
    paths = list(folder.glob("dict.txt")) or ([] if all(stated) else folder.glob("dict.*.txt"))
    found = [Dictionary.read(path) for path in paths]
    if found and all(other.symbols == found[0].symbols for other in found):
        joint = Dictionary(found[0].symbols)
        return joint, joint
    return None


def _subword_kind(dictionary: Dictionary) -> str | None:
    symbols = dictionary.symbols
    if sum(map(str.isdecimal, symbols)) > 0.9 * len(symbols):
        return "GPT-2"
    if sum(symbol.startswith("\u2581") for symbol in symbols) > 0.01 * len(symbols):
        return "sentencepiece"
    return "subword-nmt" if any(symbol.endswith("@@") for symbol in symbols) else None
