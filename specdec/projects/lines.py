"""A three-way merge of a text: block by block, and within a block sentence by sentence.

The base is what the model wrote last time. The edited version is what a person made of that, and
the new version is what the model writes now. Units are matched by their words, so an edit follows
a paragraph that either side moved.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Literal, NamedTuple

from specdec.documents.segments import spliced
from specdec.projects.matching import Unit, in_place, likeness, matched
from specdec.projects.result import Correction
from specdec.projects.versions import Version

# The places before a text's first unit and after its last.
_START, _END = -1, -2
# A unit is a split-off part of its neighbour if joining the two gains this much likeness.
_GAIN_OF_A_PART = 0.1
# A block with more segments than a table's row, such as a page on one line, is never lost whole.
_FEW_SEGMENTS = 12

# Where added units are from a unit of the base: in its paragraph, or in paragraphs below that.
_Where = Literal["before", "after", "below"]


@dataclass
class Side:
    """One version's units within a stretch of its text."""

    version: Version
    whole: Unit
    units: list[Unit]
    # For each of the base's units that this side still has: its index here.
    places: dict[int, int] = field(default_factory=dict)

    @classmethod
    def of_blocks(cls, version: Version) -> "Side":
        return cls(version, Unit(version.text), version.blocks())

    def inside(self, block: Unit) -> "Side":
        return Side(self.version, block, self.version.sentences(block))

    def match(self, base: "Side") -> None:
        """A unit that was split in two becomes one unit again."""
        origins = {own: index for index, own in matched(base.units, self.units).items()}
        units: list[Unit] = []
        taken = free = 0
        for own in sorted(origins):
            units += self.units[taken:own]
            unit, wanted, taken = self.units[own], base.units[origins[own]], own + 1
            while len(units) > free and (both := self._joined(units[-1], unit, unit, wanted)):
                unit = both
                units.pop()
            while taken < len(self.units) and taken not in origins:
                if not (both := self._joined(unit, self.units[taken], unit, wanted)):
                    break
                unit, taken = both, taken + 1
            self.places[origins[own]] = len(units)
            units.append(unit)
            free = len(units)
        self.units = units + self.units[taken:]

    def unit_for(self, index: int) -> Unit | None:
        return self.units[self.places[index]] if index in self.places else None

    def with_origins(self) -> Iterator[tuple[int, int | None]]:
        """Each unit's index, with its index in the base."""
        origins = {own: index for index, own in self.places.items()}
        return ((own, origins.get(own)) for own in range(len(self.units)))

    def by_neighbour(
        self, units: Iterable[tuple[int, int | None]]
    ) -> dict[tuple[int, _Where], list[int]]:
        """The units that have no origin, by the base's unit that they go with."""
        found: dict[tuple[int, _Where], list[int]] = {}
        last, run = _START, list[int]()
        for own, index in [*units, (len(self.units), _END)]:
            if index is None:
                run.append(own)
                continue
            starts = [at for at, each in enumerate(run) if self.units[each].starts_paragraph]
            is_head = starts and index != _END and not self.units[own].starts_paragraph
            first, cut = min(starts, default=len(run)), starts[-1] if is_head else len(run)
            if run:
                found[last, "after"], found[last, "below"] = run[:first], run[first:cut]
                found[index, "before"] = run[cut:]
            last, run = index, []
        return found

    def gap_before(self, index: int) -> str:
        start = self.units[index - 1].end if index else self.whole.start
        end = self.units[index].start if index < len(self.units) else self.whole.end
        return self.version.text[start:end]

    def _joined(self, first: Unit, second: Unit, own: Unit, wanted: Unit) -> Unit | None:
        if first.key is not None or second.key is not None or own.unspaced == wanted.unspaced:
            return None
        together = likeness(first.words + second.words, wanted.words)
        if together < likeness(own.words, wanted.words) + _GAIN_OF_A_PART:
            return None
        return self.version.unit(first.start, second.end)


class _Item(NamedTuple):
    """A unit of the result, with its index in each version that has it."""

    text: str
    base: int | None
    edited: int | None
    new: int | None


def replaced(base: Unit | None, edited: Unit | None, new: Unit | None) -> Correction:
    before, correction, output = (unit.text.strip() if unit else "" for unit in (base, edited, new))
    return Correction(correction=correction, before=before, output=output)


def is_conflict(base: Unit | None, edited: Unit | None, new: Unit | None) -> bool:
    """Whether both sides changed a unit, each in its own way. None is a deleted unit."""
    return len({unit and unit.unspaced for unit in (base, edited, new)}) == 3


def chosen(base: Unit, edited: Unit | None, new: Unit | None) -> Unit | None:
    """The side that changed a unit that has no conflict. Words count for more than spacing."""
    if not (edited and new):
        return None
    if edited.text.splitlines() == base.text.splitlines():
        return new
    return new if base.unspaced == edited.unspaced != new.unspaced else edited


def letters(text: str) -> str:
    return "".join(filter(str.isalnum, text))


def _has_other_words(base: Unit, edited: Unit | None) -> bool:
    """A formatter's commas and brackets do not count."""
    return letters(base.text) != letters(edited.text if edited else "")


def _chain(first: int, following: Mapping[int, int]) -> Iterator[int]:
    yield first
    while first in following:
        yield (first := following[first])


def _runs_that_are_missing(side: Side, other: Side) -> Iterator[list[tuple[int, int | None]]]:
    """Within a paragraph, the runs of units that `other` lacks, if it deleted syntax among them.

    What `side` added at a run's edge is no part of it, unless the run is the whole paragraph.
    """
    units = side.units
    runs: list[list[tuple[int, int | None]]] = [[]]
    for own, index in side.with_origins():
        if index in other.places or units[own].starts_paragraph:
            runs.append([])
        if index not in other.places:
            runs[-1].append((own, index))
    for run in runs:
        deleted = [at for at, (_, index) in enumerate(run) if index is not None]
        if any(units[run[at][0]].is_syntax for at in deleted):
            edges = run[0][0], run[-1][0] + 1
            is_whole = all(at == len(units) or units[at].starts_paragraph for at in edges)
            yield run if is_whole else run[deleted[0] : deleted[-1] + 1]


class Merge:
    """`text` is the result, and `conflicts` are the edits that the other side changed too.

    In a conflict the new version wins, unless `keeps_edits`.
    """

    def __init__(
        self, base: Side, edited: Side, new: Side, keeps_edits: bool, has_blocks: bool = True
    ) -> None:
        self._base, self._edited, self._new = base, edited, new
        self._keeps_edits, self._has_blocks = keeps_edits, has_blocks
        self.conflicts: list[Correction] = []
        edited.match(base)
        new.match(base)
        self._texts = [self._merged(index) for index in range(len(base.units))]
        self._dropped: set[int] = set()
        if has_blocks and not keeps_edits:
            self._keep_structures_whole()
        self.text = "".join(self._with_gaps(self._items()))

    def in_new_layout(self) -> tuple[str, list[Correction]]:
        """The new version with only the person's changes to its prose, and the other edits."""
        base, edited, new = self._base, self._edited, self._new
        edits, lost = [], list(self.conflicts)
        for index, unit in enumerate(base.units):
            own, other, text = edited.unit_for(index), new.unit_for(index), self._texts[index]
            if own and other and text is not None and not other.is_syntax and other.key is None:
                edits.append((other.start, other.end, text))
            elif (
                _has_other_words(unit, own) and not is_conflict(unit, own, other) and (own or other)
            ):
                lost.append(replaced(unit, own, other))
        present = {letters(unit.text) for unit in new.units} | {""}
        added = (edited.units[own] for own, index in edited.with_origins() if index is None)
        lost += [replaced(None, unit, None) for unit in added if letters(unit.text) not in present]
        return spliced(new.version.text, sorted(edits)), list(dict.fromkeys(lost))

    def _keep_structures_whole(self) -> None:
        """Text cannot stand without the syntax around it, as a subtitle needs its timing."""
        base, edited, new = self._base, self._edited, self._new
        for run in _runs_that_are_missing(new, edited):
            if any(index is None or self._texts[index] is not None for _, index in run):
                for own, index in run:
                    if index is not None and self._texts[index] is None:
                        self._texts[index] = (unit := new.units[own]).text
                        if not unit.is_syntax:
                            self.conflicts.append(replaced(base.units[index], None, unit))
        for run in _runs_that_are_missing(edited, new):
            added = [own for own, index in run if index is None]
            self._dropped.update(added)
            self.conflicts += [replaced(None, edited.units[own], None) for own in added]

    def _merged(self, index: int) -> str | None:
        base = self._base.units[index]
        edited, new = self._edited.unit_for(index), self._new.unit_for(index)
        if self._has_blocks and edited and new and len({base.text, edited.text, new.text}) == 3:
            sides = self._base.inside(base), self._edited.inside(edited), self._new.inside(new)
            inner = Merge(*sides, self._keeps_edits, has_blocks=False)
            # A person who joined two sentences has put the outdated one's words into the other.
            is_tangled = len(sides[1].places) < len(sides[0].units)
            is_small = len(self._base.version.spans_in(base.start, base.end)) <= _FEW_SEGMENTS
            if not (inner.conflicts and (self._keeps_edits or (is_tangled and is_small))):
                self.conflicts += inner.conflicts
                return inner.text
        left = [letters(unit.text) for unit in (edited, new) if unit]
        if base.key is not None and left == [letters(base.text)]:  # only its comma came or went
            return None
        if is_conflict(base, edited, new):
            self.conflicts.append(replaced(base, edited, new))
            winner = edited if self._keeps_edits else new
        else:
            winner = chosen(base, edited, new)
        return winner.text if winner else None

    def _items(self) -> Iterator[_Item]:
        """The new version's order, with the person's moves. Added units go with a neighbour."""
        edited, new = self._edited, self._new
        common = [i for _, i in edited.with_origins() if i is not None and i in new.places]
        unmoved = in_place(common)
        moved = {last: i for last, i in pairwise([_START, *common]) if i not in unmoved}
        order = [
            index
            for _, index in new.with_origins()
            if index is not None and (index in unmoved or index not in edited.places)
        ]
        # A unit that the source dropped is here only if the person's version of it stays.
        added = edited.by_neighbour(
            (own, index if index in new.places else None)
            for own, index in edited.with_origins()
            if own not in self._dropped
            and (index is None or index in new.places or self._texts[index] is not None)
        )
        fresh = new.by_neighbour(new.with_origins())
        keys = {edited.units[own].key for run in added.values() for own in run} - {None}

        def additions(index: int, where: _Where) -> list[_Item]:
            wanted = [
                own for own in fresh.get((index, where), ()) if new.units[own].key not in keys
            ]
            return self._additions(added.get((index, where), ()), wanted)

        # New paragraphs wait for the end of a paragraph, which the other side may have lengthened.
        waiting: list[_Item] = []
        for first in [_START, *order]:
            for index in _chain(first, moved):
                head, units = (
                    additions(index, "before"),
                    (edited.unit_for(index), new.unit_for(index)),
                )
                if head or any(unit and unit.starts_paragraph for unit in units):
                    yield from [*waiting, *head]
                    waiting = []
                if index != _START and (text := self._texts[index]) is not None:
                    yield _Item(text, index, edited.places.get(index), new.places[index])
                yield from additions(index, "after")
                waiting += additions(index, "below")
        yield from waiting

    def _additions(self, added: Sequence[int], fresh: Sequence[int]) -> list[_Item]:
        """What both sides put in one place. A person may have translated the new text by hand."""
        ours, theirs = [self._edited.units[i] for i in added], [self._new.units[i] for i in fresh]
        pairs = matched(theirs, ours, guesses=False) if ours and theirs else {}
        if all(theirs[i].is_syntax for i in pairs) and len(pairs) < len(theirs):  # as a fence is
            pairs = {}
        own = [_Item(unit.text, None, i, None) for i, unit in zip(added, ours, strict=True)]
        others = [
            own[pairs[at]]._replace(new=i) if at in pairs else _Item(theirs[at].text, None, None, i)
            for at, i in enumerate(fresh)
        ]
        paired = set(pairs.values())
        rest = [item for at, item in enumerate(own) if at not in paired]
        first = min(paired, default=len(own))
        return [*rest[:first], *others, *rest[first:]]

    def _with_gaps(self, items: Iterator[_Item]) -> Iterator[str]:
        sides = self._base, self._edited, self._new
        start = before = _Item("", _START, _START, _START)
        end = _Item("", *(len(side.units) for side in sides))
        for item in [*items, end]:
            places = list(zip(sides, before[1:], item[1:], strict=True))
            base, edited, new = (
                side.gap_before(second) if first is not None and second == first + 1 else None
                for side, first, second in places
            )
            if edited is not None and (new is None or edited != base):
                yield edited
            elif new is not None:
                yield new
            elif before is start or item is end:
                yield self._new.gap_before(0 if before is start else len(self._new.units))
            else:  # the two have never been neighbours, so they get the wider of their gaps
                gaps = [side.gap_before(at) for side, _, at in places if at is not None]
                gaps += [side.gap_before(at + 1) for side, at, _ in places if at is not None]
                widest = max(gaps, key=lambda gap: (gap.count("\n"), len(gap)))
                yield widest or ("" if self._has_blocks else " ")
            yield item.text
            before = item
