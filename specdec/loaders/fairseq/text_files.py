"""Find a fairseq checkpoint's dictionaries and subword model, which are separate files."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from specdec.errors import SpecDecError
from specdec.loaders.fairseq.data_bin import language_pairs
from specdec.loaders.fairseq.dictionary import Dictionary
from specdec.loaders.fairseq.subwords import Spaces, Subwords, read_subwords
from specdec.options import TextFiles

# The usual file names for each kind of subword model.
_SUBWORD_FILES = {
    "sentencepiece": ("sentencepiece*.model", "*.model", "*.spm"),
    "subword-nmt": ("bpecodes", "code", "codes", "*.codes", "codes.*", "bpe.[0-9]*"),
    "GPT-2": ("vocab.bpe",),
}
_SUBWORD_SETTINGS = ("sentencepiece_model", "sentencepiece_vocab", "bpe_codes", "gpt2_vocab_bpe")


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
            "is the source's: name them with --source-dict and --target-dict"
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
            "name it with --bpe-model, or pass --bpe-model none for text that is split already"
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
