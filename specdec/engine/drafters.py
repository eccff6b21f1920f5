"""From what the user gives as a drafter to one that is known to fit the verifier."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from specdec.decoding.drafting import Drafter
from specdec.drafters.attached import AttachedDrafter
from specdec.drafters.autoregressive import AutoregressiveDrafter
from specdec.drafters.copy import CopyDrafter
from specdec.drafters.independent import IndependentDrafter
from specdec.drafters.ngram import NgramDrafter
from specdec.drafters.none import NoDrafter
from specdec.drafters.static.autoregressive import StaticAutoregressiveDrafter
from specdec.drafters.static.independent import StaticIndependentDrafter
from specdec.errors import SpecDecError
from specdec.loaders.attached import StoredDrafter, shipped_drafters
from specdec.loaders.fairseq.checkpoint import FairseqCheckpoint
from specdec.loaders.fairseq.dictionary import UNK, digest
from specdec.loaders.fairseq.spec_drafter import (
    ATTACHED_SETTING,
    DIGEST_SETTING,
    SpecDrafterCheckpoint,
    is_spec_drafter,
)
from specdec.loaders.fairseq.stored import StoredModel
from specdec.loaders.fairseq.text_files import dictionaries_in
from specdec.loaders.ngrams import StoredNgrams
from specdec.loaders.opening import AnyCheckpoint, fairseq_file, open_hugging_face
from specdec.model.config import ModelConfig
from specdec.model.transformer import EncoderDecoder
from specdec.options import Options

if TYPE_CHECKING:
    from specdec.loaders.checkpoint import Checkpoint


@dataclass(frozen=True)
class DrafterChoice:
    """A drafter whose weights, if it has any, are still to be loaded."""

    name: str
    # From the loaded verifier.
    load: Callable[[EncoderDecoder], Drafter[Any]]
    # The longest block that it can draft, if there is a limit.
    most_tokens: int | None = None
    # Whether it may draw its tokens at random, under sampling.
    samples: bool = False
    is_hugging_face_model: bool = False

    def check(self, options: Options) -> None:
        if self.most_tokens == 0 and (options.block_size or options.lossy_rule):
            raise SpecDecError(
                "--block-size, --beta and --lenience act on drafts, and --drafter none makes none"
            )
        if self.most_tokens and (options.block_size or 0) > self.most_tokens:
            raise SpecDecError(
                f"--block-size {options.block_size} is more than the {self.most_tokens} tokens "
                f"that {self.name} was trained to draft"
            )


def choose_drafter(drafter: object, verifier: AnyCheckpoint) -> DrafterChoice:
    if isinstance(drafter, Drafter) and not isinstance(drafter, type):
        return DrafterChoice(type(drafter).__name__, lambda _: drafter, samples=True)
    if not isinstance(drafter, str | os.PathLike):
        raise SpecDecError(
            "the drafter must be 'copy', 'none', a model, or an object with the methods "
            f"start and draft, not {drafter!r}"
        )
    if drafter == "copy":
        return DrafterChoice("copy", lambda _: CopyDrafter(target_ids(verifier)))
    if drafter == "none":
        return DrafterChoice("none", lambda _: NoDrafter(), most_tokens=0)
    opened = _open(os.fspath(drafter))
    if isinstance(opened, StoredNgrams):
        return _ngrams(opened, verifier)
    if isinstance(opened, StoredDrafter):
        return _attached(opened, verifier)
    if isinstance(opened, StoredModel):
        return _from_fairseq(opened, verifier)
    if isinstance(verifier, FairseqCheckpoint):  # the two formats spell their symbols differently
        _check_sizes(opened.name, opened.config, verifier, spare_rows=1)
    elif opened.tokenizer.vocabularies() != verifier.tokenizer.vocabularies():
        raise _another_vocabulary(opened.name, verifier)
    return _smaller_model(opened)


def static_twin(drafter: Drafter[Any]) -> Drafter[Any] | None:
    """For a drafter with a model of its own: one that drafts in a graph."""
    if isinstance(drafter, AttachedDrafter):
        return drafter.static()
    if isinstance(drafter, AutoregressiveDrafter):
        return StaticAutoregressiveDrafter(drafter.model)
    if isinstance(drafter, IndependentDrafter):
        return StaticIndependentDrafter(drafter.model)
    return None


def _open(name: str) -> "StoredDrafter | StoredModel | StoredNgrams | Checkpoint":
    try:
        if path := fairseq_file(name):
            if ngrams := StoredNgrams.find(path):
                return ngrams
            stored = StoredModel.read(path)
            is_attached = ATTACHED_SETTING in stored.settings
            return StoredDrafter.from_fairseq(stored) if is_attached else stored
        return StoredDrafter.find(name) or open_hugging_face(name)
    except SpecDecError as error:
        names = ", ".join(["copy", "none", *shipped_drafters()])
        raise SpecDecError(f"--drafter takes {names} or a model, but {error}") from error


def _ngrams(stored: StoredNgrams, verifier: AnyCheckpoint) -> DrafterChoice:
    target = verifier.dictionaries()[1]
    if stored.vocabulary != digest([target]):
        raise _another_vocabulary(stored.name, verifier)
    return DrafterChoice(
        stored.name, lambda _: NgramDrafter(stored.load(len(target))), samples=True
    )


def _attached(stored: StoredDrafter, verifier: AnyCheckpoint) -> DrafterChoice:
    stored.verifier.check(verifier, stored.name)
    return DrafterChoice(stored.name, lambda model: load_attached(stored, verifier, model))


def load_attached(
    stored: StoredDrafter, verifier: AnyCheckpoint, model: EncoderDecoder
) -> AttachedDrafter:
    embedding = model.decoder.embedding
    table, scales = embedding.weight, getattr(embedding, "scales", None)
    return AttachedDrafter(stored.load_model(table), table, target_ids(verifier), scales)


def target_ids(verifier: AnyCheckpoint) -> list[int] | None:
    """For a model with two dictionaries: each source symbol's id in the target's."""
    if not (isinstance(verifier, FairseqCheckpoint) or verifier.tokenizer.has_target_vocabulary):
        return None
    source, target = verifier.dictionaries()
    if source.symbols == target.symbols:
        return None
    return [target.ids.get(symbol, UNK) for symbol in source.symbols]


def _from_fairseq(stored: StoredModel, verifier: AnyCheckpoint) -> DrafterChoice:
    trained_with = stored.settings.get(DIGEST_SETTING)
    if trained_with is None and isinstance(verifier, FairseqCheckpoint):
        beside = dictionaries_in(Path(stored.name).parent, stored.settings)
        trained_with = beside and digest(beside)
    if trained_with and trained_with != digest(verifier.dictionaries()):
        raise _another_vocabulary(stored.name, verifier)
    if not is_spec_drafter(stored):
        return _smaller_model(FairseqCheckpoint(stored, verifier.dictionaries()))

    checkpoint = SpecDrafterCheckpoint(stored)
    _check_sizes(stored.name, checkpoint.config.model, verifier)
    return DrafterChoice(
        stored.name,
        lambda model: IndependentDrafter(checkpoint.load_model(model.precision, model.device)),
        checkpoint.config.block_size,
    )


def _smaller_model(checkpoint: AnyCheckpoint) -> DrafterChoice:
    def load(verifier: EncoderDecoder) -> AutoregressiveDrafter:
        model = checkpoint.load_model(verifier.precision, verifier.device)
        return AutoregressiveDrafter(model, verifier.config.decoder.vocab_size)

    is_hugging_face = not isinstance(checkpoint, FairseqCheckpoint)
    return DrafterChoice(checkpoint.name, load, samples=True, is_hugging_face_model=is_hugging_face)


def _check_sizes(
    name: str, config: ModelConfig, verifier: AnyCheckpoint, spare_rows: int = 0
) -> None:
    stacks = ((config.encoder, verifier.config.encoder), (config.decoder, verifier.config.decoder))
    if any(not 0 <= own.vocab_size - other.vocab_size <= spare_rows for own, other in stacks):
        raise _another_vocabulary(name, verifier)


def _another_vocabulary(name: str, verifier: AnyCheckpoint) -> SpecDecError:
    return SpecDecError(
        f"the drafter {name} has another vocabulary than {verifier.name}; "
        "a drafter must share its verifier's tokenizer and dictionaries"
    )
