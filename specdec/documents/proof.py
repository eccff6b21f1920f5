"""Prove a translation before it is written: parsed again, it must have the source's structure."""

from collections.abc import Mapping

from specdec.documents.cancel import check_cancelled
from specdec.documents.formats import Document
from specdec.documents.segments import Segment, assemble
from specdec.errors import SpecDecError

# Each try parses the whole document, so a bound keeps the time linear.
_MOST_TRIES = 100


def damaging_segments(document: Document, texts: Mapping[Segment, str]) -> list[Segment]:
    """The segments whose new `texts` change the structure. The others are safe, all together."""
    if not (texts and (structure := document.format.structure)):
        return []
    wanted = structure(document.text)
    safe: dict[Segment, str] = {}

    def is_safe(group: list[Segment]) -> bool:
        check_cancelled()
        try:
            output = assemble(document.pieces, safe | {each: texts[each] for each in group})
            return structure(output) == wanted
        except SpecDecError:
            return False

    damaging: list[Segment] = []
    groups, tries = [list(texts)], 0
    while groups:
        group, tries = groups.pop(), tries + 1
        if tries <= _MOST_TRIES and is_safe(group):
            safe |= {each: texts[each] for each in group}
        elif tries > _MOST_TRIES or len(group) == 1:
            damaging += group
        else:
            groups += [group[len(group) // 2 :], group[: len(group) // 2]]
    return damaging
