"""From what the user gives as a drafter to one that is known to fit the verifier."""

import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from specdec.decoding.drafting import LoadedDrafter, Member, NoDrafter
from specdec.drafters.attached.checkpoint import (
    StoredDrafter,
    shipped_drafters,
    shipped_drafters_for,
)
from specdec.drafters.auto import auto_drafter
from specdec.drafters.autoregressive import autoregressive_drafter
from specdec.drafters.blockwise import StoredBlockwise
from specdec.drafters.copy import copy_drafter, hint_drafter
from specdec.drafters.custom import Drafter, custom_drafter
from specdec.drafters.independent.checkpoint import SpecDrafterCheckpoint
from specdec.drafters.independent.drafter import independent_drafter
from specdec.drafters.ngram import NgramDrafter, StoredNgrams
from specdec.drafters.self_drafter import can_draft_for_itself, rounded_token_cost, self_drafter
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
from specdec.model.transformer import EncoderDecoder
from specdec.options import Options

if TYPE_CHECKING:
    from specdec.loaders.huggingface import Checkpoint


@dataclass(frozen=True)
class DrafterChoice:
    """A drafter whose weights, if it has any, are still to be loaded."""

    name: str
    # From the loaded verifier.
    load: Callable[[EncoderDecoder], LoadedDrafter]
    # The longest block that it can draft, if there is a limit.
    max_block_size: int | None = None
    # Whether it may draw its tokens at random, under sampling. Then a draft can change a seeded
    # sample, so its length must not depend on timing.
    samples: bool = True
    serves_beams: bool = True
    is_hugging_face_model: bool = False
    reads_hints: bool = False

    def check_hint(self, options: Options) -> None:
        if not self.reads_hints:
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


NO_DRAFTER = DrafterChoice("none", lambda _: LoadedDrafter(NoDrafter), max_block_size=0)


def _copy(verifier: AnyCheckpoint) -> DrafterChoice:
    return DrafterChoice("copy", lambda m: copy_drafter(m, target_ids(verifier)), samples=False)


_SELF = DrafterChoice("self", self_drafter, samples=False, serves_beams=False)
# For one request in a batch, with its share of reading the source.
_ATTACHED_SECONDS = 6e-4


def _auto(verifier: AnyCheckpoint) -> DrafterChoice:
    trained = shipped_drafters_for(verifier)

    def load(model: EncoderDecoder) -> LoadedDrafter:
        def member(choice: DrafterChoice, **facts: Any) -> Member:
            return Member(choice.name, cache(partial(choice.load, model)), **facts)

        members = [
            member(
                _attached(each, verifier),
                token_bytes=each.config.token_bytes,
                request_seconds=_ATTACHED_SECONDS,
                reads_states=True,
            )
            for each in trained
        ]
        members.append(member(_copy(verifier)))
        if can_draft_for_itself(model.backend):
            members.append(member(_SELF, token_cost=rounded_token_cost(model), serves_beams=False))
        members.append(member(DrafterChoice("hint", hint_drafter), needs_hint=True))
        return auto_drafter(model, members)

    return DrafterChoice("auto", load, samples=False, reads_hints=True)


def names_in_auto(verifier: AnyCheckpoint, backend: Backend) -> list[str]:
    """The drafters that `auto` chooses among."""
    names = [stored.name for stored in shipped_drafters_for(verifier)]
    return [*names, "copy", *["self"] * can_draft_for_itself(backend)]


# The drafters that need no file, by name.
BUILT_IN: dict[str, Callable[[AnyCheckpoint], DrafterChoice]] = {
    "auto": _auto,
    "copy": _copy,
    "self": lambda _: _SELF,
    "none": lambda _: NO_DRAFTER,
}


def choose_drafter(drafter: object, verifier: AnyCheckpoint) -> DrafterChoice:
    if isinstance(drafter, Drafter) and not isinstance(drafter, type):
        size = verifier.config.decoder.vocab_size
        return DrafterChoice(type(drafter).__name__, lambda _: custom_drafter(drafter, size))
    if not isinstance(drafter, str | os.PathLike):
        raise SpecDecError(
            f"the drafter must be {', '.join(map(repr, BUILT_IN))}, a model, or an object with "
            f"the methods start and draft, not {drafter!r}"
        )
    if isinstance(drafter, str) and drafter in BUILT_IN:
        return BUILT_IN[drafter](verifier)
    opened = _open(os.fspath(drafter), option("drafter"), BUILT_IN)
    if isinstance(opened, StoredNgrams):
        return _ngrams(opened, verifier)
    if isinstance(opened, StoredDrafter):
        return attached_choice(opened, verifier)
    if isinstance(opened, StoredModel):
        is_blockwise = BLOCKWISE_SETTING in opened.settings
        return (_blockwise if is_blockwise else _from_fairseq)(opened, verifier)
    if isinstance(verifier, FairseqCheckpoint):  # the two formats spell their symbols differently
        _check_sizes(opened.name, opened.config, verifier, spare_rows=1)
    elif opened.tokenizer.vocabularies() != verifier.tokenizer.vocabularies():
        raise _another_vocabulary(opened.name, verifier)
    return _smaller_model(opened)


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
        return StoredDrafter.find(name) or open_hugging_face(name)
    except SpecDecError as error:
        names = ", ".join([*built_in, *shipped_drafters()])
        raise SpecDecError(f"{given_as} takes {names} or a model, but {error.message}") from error


def open_attached(name: str, verifier: AnyCheckpoint) -> tuple[StoredDrafter, AnyCheckpoint | None]:
    """An attached drafter to go on from, and its own verifier if that is unrelated to this one."""
    opened = None if name in BUILT_IN else _open(name, "--start-from", [])
    if not isinstance(opened, StoredDrafter):
        raise SpecDecError(f"--start-from takes an attached drafter, and {name} is none")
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


def _ngrams(stored: StoredNgrams, verifier: AnyCheckpoint) -> DrafterChoice:
    target = verifier.dictionaries()[1]
    if stored.vocabulary != digest([target]):
        raise _another_vocabulary(stored.name, verifier)

    def load(_: EncoderDecoder) -> LoadedDrafter:
        return LoadedDrafter(partial(NgramDrafter, stored.load(len(target))))

    return DrafterChoice(stored.name, load)


def attached_choice(stored: StoredDrafter, verifier: AnyCheckpoint) -> DrafterChoice:
    stored.verifier.check(verifier, stored.name)
    return _attached(stored, verifier)


def _attached(stored: StoredDrafter, verifier: AnyCheckpoint) -> DrafterChoice:
    return DrafterChoice(
        stored.name, lambda model: stored.load(model, target_ids(verifier)), samples=False
    )


def _blockwise(stored: StoredModel, verifier: AnyCheckpoint) -> DrafterChoice:
    heads = StoredBlockwise(stored)
    heads.record.verifier.check(verifier, stored.name)
    return DrafterChoice(stored.name, heads.load, heads.record.config.block_size, samples=False)


def _from_fairseq(stored: StoredModel, verifier: AnyCheckpoint) -> DrafterChoice:
    trained_with = stored.settings.get(DIGEST_SETTING)
    if trained_with is None and isinstance(verifier, FairseqCheckpoint):
        beside = dictionaries_in(Path(stored.name).parent, stored.settings)
        trained_with = beside and digest(beside)
    if trained_with and trained_with != digest(verifier.dictionaries()):
        raise _another_vocabulary(stored.name, verifier)
    if not stored.is_spec_drafter:
        return _smaller_model(FairseqCheckpoint(stored, verifier.dictionaries()))

    checkpoint = SpecDrafterCheckpoint(stored)
    _check_sizes(stored.name, checkpoint.config.model, verifier)
    return DrafterChoice(
        stored.name,
        lambda model: independent_drafter(checkpoint.load_model(model.backend)),
        checkpoint.config.block_size,
        samples=False,
    )


def _smaller_model(checkpoint: AnyCheckpoint) -> DrafterChoice:
    def load(verifier: EncoderDecoder) -> LoadedDrafter:
        model = checkpoint.load_model(verifier.backend)
        return autoregressive_drafter(model, verifier.config.decoder.vocab_size)

    is_hugging_face = not isinstance(checkpoint, FairseqCheckpoint)
    return DrafterChoice(checkpoint.name, load, is_hugging_face_model=is_hugging_face)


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
