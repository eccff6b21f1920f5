"""From what the user gives as a drafter to one that is known to fit the verifier."""

import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from specdec.decoding.drafting import Description
from specdec.decoding.request import Request
from specdec.drafters.attached.checkpoint import StoredDrafter
from specdec.drafters.autoregressive import smaller_model
from specdec.drafters.blockwise import StoredBlockwise
from specdec.drafters.copy import HINT_DRAFTER, copy_drafter
from specdec.drafters.custom import Drafter, custom_drafter
from specdec.drafters.independent.checkpoint import SpecDrafterCheckpoint
from specdec.drafters.independent.drafter import independent_drafter
from specdec.drafters.library import drafters_for, folder_of, named_drafters
from specdec.drafters.ngram import StoredNgrams
from specdec.drafters.self_drafter import SELF_DRAFTER
from specdec.drafters.task import Task
from specdec.errors import SpecDecError, option
from specdec.loaders.fairseq.checkpoint import FairseqCheckpoint, dictionaries_in
from specdec.loaders.fairseq.data_bin import digest
from specdec.loaders.fairseq.stored import (
    ATTACHED_SETTING,
    BLOCKWISE_SETTING,
    DIGEST_SETTING,
    StoredModel,
)
from specdec.loaders.opening import (
    AnyCheckpoint,
    fairseq_file,
    open_hugging_face,
    open_verifier,
    target_ids,
)
from specdec.model.backend import Backend
from specdec.model.config import ModelConfig
from specdec.options import Options

if TYPE_CHECKING:
    from specdec.loaders.huggingface import Checkpoint


@dataclass(frozen=True)
class DrafterChoice:
    """What `drafter` names: `auto`'s members, the likeliest to pay first; or one; or none."""

    name: str
    members: Sequence[Description]

    @classmethod
    def alone(cls, description: Description) -> "DrafterChoice":
        return cls(description.name, [description])

    @property
    def max_block_size(self) -> int | None:
        """The longest block that it can draft, if there is a limit."""
        return self.members[0].max_block_size if self.members else 0

    @property
    def serves_beams(self) -> bool:
        return not self.members or any(each.serves_beams for each in self.members)

    @property
    def is_hugging_face_model(self) -> bool:
        return any(each.is_hugging_face_model for each in self.members)

    def serving(self, requests: Sequence[Request], backend: Backend) -> list[Description]:
        """The members that may draft for any of these requests, were they to have no hint."""
        usable = [each for each in self.members if each.runs_on(backend) and not each.needs_hint]
        return [each for each in usable if not each.fits or any(map(each.fits, requests))]

    def check_hint(self, options: Options) -> None:
        if not any(each.needs_hint for each in self.members):
            raise SpecDecError(
                f"a hint needs {option('drafter')} auto, as {self.name} does not read it"
            )
        if options.lossy_rule:
            raise SpecDecError(f"under {options.lossy_rule}, a hint could change the text")

    def check(self, options: Options) -> None:
        if not self.serves_beams and options.has_beams:
            raise SpecDecError(
                f"{option('drafter')} {self.name} does not draft for beam search: pass "
                f"{option('beam')} 1"
            )
        if self.max_block_size == 0 and options.acceptance is not None:
            raise SpecDecError(
                f"{option('acceptance')} judges drafts, and {option('drafter')} none makes none"
            )
        if self.max_block_size == 0 and (options.block_size or options.lossy_rule):
            raise SpecDecError(
                f"{option('block_size')}, {option('beta')} and {option('lenience')} act on drafts, "
                f"and {option('drafter')} none makes none"
            )
        if self.max_block_size and (options.block_size or 0) > self.max_block_size:
            raise SpecDecError(
                f"{option('block_size')} {options.block_size} is more than the "
                f"{self.max_block_size} tokens that {self.name} was trained to draft"
            )


def _auto(verifier: AnyCheckpoint) -> list[Description]:
    trained = [
        replace(stored.describe(verifier), fits=(stored.task or Task()).fits)
        for stored in drafters_for(verifier)
    ]
    return [*trained, *BUILT_IN["copy"](verifier), SELF_DRAFTER, HINT_DRAFTER]


# The members of each choice that needs no file, by name.
BUILT_IN: dict[str, Callable[[AnyCheckpoint], list[Description]]] = {
    "auto": _auto,
    "copy": lambda verifier: [copy_drafter(partial(target_ids, verifier))],
    "self": lambda _: [SELF_DRAFTER],
    "none": lambda _: [],
}


def choose_drafter(drafter: object, verifier: AnyCheckpoint) -> DrafterChoice:
    if isinstance(drafter, str) and drafter in BUILT_IN:
        return DrafterChoice(drafter, BUILT_IN[drafter](verifier))
    return DrafterChoice.alone(_describe(drafter, verifier))


def _describe(drafter: object, verifier: AnyCheckpoint) -> Description:
    if isinstance(drafter, Drafter) and not isinstance(drafter, type):
        return custom_drafter(drafter)
    if not isinstance(drafter, str | os.PathLike):
        raise SpecDecError(
            f"the drafter must be {', '.join(map(repr, BUILT_IN))}, a model, or an object with "
            f"the methods start and draft, not {drafter!r}"
        )
    opened = _open(os.fspath(drafter), option("drafter"), BUILT_IN)
    if isinstance(opened, StoredNgrams):
        return _ngrams(opened, verifier)
    if isinstance(opened, StoredDrafter):
        return _attached(opened, verifier)
    if isinstance(opened, StoredModel):
        is_blockwise = BLOCKWISE_SETTING in opened.settings
        return (_blockwise if is_blockwise else _from_fairseq)(opened, verifier)
    if isinstance(verifier, FairseqCheckpoint):  # the two formats spell their symbols differently
        _check_sizes(opened.name, opened.config, verifier, spare_rows=1)
    elif opened.tokenizer.vocabularies() != verifier.tokenizer.vocabularies():
        raise _another_vocabulary(opened.name, verifier)
    return smaller_model(opened)


def _open(
    name: str, given_as: str, built_in: Iterable[str]
) -> "StoredDrafter | StoredModel | StoredNgrams | Checkpoint":
    try:
        if path := fairseq_file(name):
            if ngrams := StoredNgrams.find(path):
                return ngrams
            stored = StoredModel.read(path)
            is_attached = ATTACHED_SETTING in stored.settings
            return StoredDrafter.from_fairseq(stored) if is_attached else stored
        return StoredDrafter.find(name, folder_of(name)) or open_hugging_face(name)
    except SpecDecError as error:
        names = ", ".join([*built_in, *named_drafters()])
        raise SpecDecError(f"{given_as} takes {names} or a model, but {error.message}") from error


def stored_attached(name: str, given_as: str) -> StoredDrafter:
    """`given_as` is the flag or the command to name in an error."""
    opened = None if name in BUILT_IN else _open(name, given_as, [])
    if not isinstance(opened, StoredDrafter):
        raise SpecDecError(f"{given_as} takes an attached drafter, and {name} is none")
    return opened


def open_attached(name: str, verifier: AnyCheckpoint) -> tuple[StoredDrafter, AnyCheckpoint | None]:
    """An attached drafter to go on from, and its own verifier if that is unrelated to this one."""
    opened = stored_attached(name, "--start-from")
    if (own := opened.verifier).is_related_to(verifier):
        return opened, None
    if own.vocabulary != digest(verifier.dictionaries()):
        raise _another_vocabulary(name, verifier)
    try:
        own.check(former := open_verifier(own.name), name)
    except SpecDecError as error:
        raise SpecDecError(
            f"to carry {name} over to {verifier.name}, its verifier {own.name} must open: "
            f"{error.message}"
        ) from error
    return opened, former


def _ngrams(stored: StoredNgrams, verifier: AnyCheckpoint) -> Description:
    target = verifier.dictionaries()[1]
    if stored.vocabulary != digest([target]):
        raise _another_vocabulary(stored.name, verifier)
    return stored.describe(len(target))


def attached_choice(stored: StoredDrafter, verifier: AnyCheckpoint) -> DrafterChoice:
    return DrafterChoice.alone(_attached(stored, verifier))


def _attached(stored: StoredDrafter, verifier: AnyCheckpoint) -> Description:
    stored.verifier.check(verifier, stored.name)
    return stored.describe(verifier)


def _blockwise(stored: StoredModel, verifier: AnyCheckpoint) -> Description:
    heads = StoredBlockwise(stored)
    heads.record.verifier.check(verifier, stored.name)
    return heads.describe()


def _from_fairseq(stored: StoredModel, verifier: AnyCheckpoint) -> Description:
    trained_with = stored.settings.get(DIGEST_SETTING)
    if trained_with is None and isinstance(verifier, FairseqCheckpoint):
        beside = dictionaries_in(Path(stored.name).parent, stored.settings)
        trained_with = beside and digest(beside)
    if trained_with and trained_with != digest(verifier.dictionaries()):
        raise _another_vocabulary(stored.name, verifier)
    if not stored.is_spec_drafter:
        return smaller_model(FairseqCheckpoint(stored, verifier.dictionaries()))

    checkpoint = SpecDrafterCheckpoint(stored)
    _check_sizes(stored.name, checkpoint.config.model, verifier)
    return independent_drafter(stored.name, checkpoint)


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
