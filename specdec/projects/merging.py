"""Bring a person's edits of the last translation into the new translation.

Whatever the edits were, each one is in the result, or is returned as a `Correction`.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from specdec.documents.formats import Document
from specdec.documents.proof import damaging_segments
from specdec.documents.segments import Segment, assemble, segments_of, written
from specdec.errors import SpecDecError
from specdec.projects.lines import Merge, Side, chosen, is_conflict, letters, replaced
from specdec.projects.matching import Unit, matched
from specdec.projects.result import Correction
from specdec.projects.versions import Version


class Merged(NamedTuple):
    text: str
    replaced: list[Correction]
    # Only the person's words could be kept, and not the layout of the person's file.
    is_rebuilt: bool = False


def merged_text(
    base: str, edited: str, new: str, parse: Callable[[str], Document], keeps_edits: bool = False
) -> Merged:
    """Where both sides changed a passage, the new version wins, unless `keeps_edits`."""
    if base in (edited, new):
        return Merged(new if base == edited else edited, [])
    document = parse(new)
    versions = Version.of(parse(base)), Version.of(parse(edited)), Version.of(document)
    values, conflicts = _merged_entries(*versions, keeps_edits)
    # The entries are now alike in all versions, and what is left to merge is the layout.
    before, ours, theirs = (Side.of_blocks(version.with_values(values)) for version in versions)
    merge = Merge(before, ours, theirs, keeps_edits)
    is_sound = partial(_is_sound, before.version, ours.version, theirs.version, parse)
    had, has = (letters(side.version.text) if values else "" for side in (before, ours))

    def is_reflowed(old: str, own: str) -> bool:
        """Whether a formatter only joined or parted these lines of a catalog."""
        return bool(values) and letters(old) in has and letters(own) in had

    entries = ((unit, ours.unit_for(i)) for i, unit in enumerate(before.units) if unit.key)
    pairs = ((unit.text, own.text) for unit, own in entries if own)
    has_other_lines = any(letters(a) != letters(b) and is_reflowed(a, b) for a, b in pairs)
    text, lost = document.format.rejoined(merge.text), [] if keeps_edits else merge.conflicts
    if is_rebuilt := has_other_lines or not is_sound(text):
        text, lost = merge.in_new_layout()
        if not is_sound(text):
            raise SpecDecError("its edits and the source's changes make no valid file together")
    lost = [each for each in lost if not is_reflowed(each.before, each.correction)]
    return Merged(text, conflicts + lost, is_rebuilt and not (values and had == has))


def _is_sound(
    base: Version, edited: Version, new: Version, parse: Callable[[str], Document], text: str
) -> bool:
    """Whether a merged text parses, and has each entry once, under its key and with its value."""
    try:
        merged = Version.of(parse(text))
    except SpecDecError:
        return False
    found, allowed = merged.values(), edited.values() | new.values()
    needed = new.entries().keys() - (base.entries().keys() - edited.entries().keys())
    return (
        len(found) == sum(span.key is not None for span in merged.spans)
        and needed <= found.keys() <= allowed.keys()
        and all(unit.unspaced == allowed[key].unspaced for key, unit in found.items())
    )


def paragraphs_of(document: Document) -> list[str]:
    """All that a merge compares of a file that is no text. Its program rewrites all the rest."""
    return [written(segment.parts) for segment in segments_of(document.pieces)]


def merged_paragraphs(
    base: Sequence[str], edited: Document, new: Document, keeps_edits: bool = False
) -> Merged:
    """For a file that is no text: the new version, with the person's words in its paragraphs."""
    before, ours, theirs = (
        [Unit(text) for text in texts]
        for texts in (base, paragraphs_of(edited), paragraphs_of(new))
    )
    in_ours, in_theirs = matched(before, ours), matched(before, theirs)
    corrected, places = list(segments_of(edited.pieces)), list(segments_of(new.pieces))
    texts: dict[Segment, str] = {}
    carried: dict[Segment, Correction] = {}
    lost = []
    for index, unit in enumerate(before):
        own = ours[in_ours[index]] if index in in_ours else None
        other = theirs[in_theirs[index]] if index in in_theirs else None
        if (own and own.unspaced) in (unit.unspaced, other and other.unspaced):
            continue
        if own and other and (keeps_edits or not is_conflict(unit, own, other)):
            place = places[in_theirs[index]]
            if (text := new.format.carried(place, corrected[in_ours[index]])) is not None:
                texts[place], carried[place] = text, replaced(unit, own, other)
                continue
        lost.append(replaced(unit, own, other))
    for place in damaging_segments(new, texts):
        lost.append(carried[place])
        del texts[place]
    paired, present = set(in_ours.values()), {unit.unspaced for unit in theirs}
    added = (unit for index, unit in enumerate(ours) if index not in paired)
    lost += [replaced(None, unit, None) for unit in added if unit.unspaced not in present]
    return Merged(assemble(new.pieces, texts), lost, True)


def _merged_entries(
    base: Version, edited: Version, new: Version, keeps_edits: bool
) -> tuple[dict[str, str], list[Correction]]:
    """The text for each key of a catalog, and the corrections that have no place."""
    before, ours, theirs = base.values(), edited.values(), new.values()
    renamed = {
        unit.text: key for key, unit in theirs.items() if key not in before and key not in ours
    }
    values, conflicts = {}, []
    for key, span in edited.entries().items():
        unit, own, other = before.get(key), ours[key], theirs.get(key)
        if unit is None:  # the person was the first to add this key
            is_filled = any(segments_of([span.piece]))
            values[key] = (own if is_filled or not other else other).text
        elif other is None and unit.text != own.text and unit.text in renamed:
            values[key], values[renamed.pop(unit.text)] = unit.text, own.text
        elif is_conflict(unit, own, other):
            conflicts += [] if keeps_edits and other else [replaced(unit, own, other)]
            values[key] = (own if keeps_edits and other else other or unit).text
        else:
            values[key] = (chosen(unit, own, other) or unit).text
    return values, conflicts
