"""Put a sentence's tags and line breaks into its translation. The model never sees them.

A pair of tags goes around the words that are most like a hint, which is a translation of what it
held. All else goes to the same share of the sentence as before.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate

from rapidfuzz.fuzz import ratio

from specdec.checks import DENSE_SCRIPTS
from specdec.documents.segments import OBJECT, Markup, Part, is_kind, plain_text
from specdec.documents.sentences import TOKEN

# How much a window's likeness to its hint, from 0 to 1, loses if it is a whole sentence away.
_DISTANCE_COST = 0.2
# Below this likeness, the place is a guess.
SURE = 0.72


@dataclass(eq=False)
class Span:
    """What a pair of tags holds. If one of the two is in another sentence, it reaches the edge."""

    opening: Markup | None = None
    closing: Markup | None = None
    # Indices of the source's parts.
    first: int = 0
    end: int = 0
    children: list["Span"] = field(default_factory=list)
    # The indices of the points and breaks that are in no child.
    marks: list[int] = field(default_factory=list)
    # What its words may be in the translation, with `OBJECT` for a word of markup.
    hints: list[str] = field(default_factory=list)
    likeness: float = 1.0

    @classmethod
    def of(cls, parts: Sequence[Part]) -> "Span":
        """The whole sentence, as a tree."""
        stack = [cls()]
        for index, part in enumerate(parts):
            if isinstance(part, str) or part.reading == OBJECT:
                continue
            if part.kind == "open":
                stack.append(cls(part, first=index + 1, end=len(parts)))
                stack[-2].children.append(stack[-1])
            elif part.kind == "close":
                closed = stack.pop()
                closed.closing, closed.end = part, index
                stack = stack or [cls(children=[closed])]
            else:
                stack[-1].marks.append(index)
        stack[0].end = len(parts)
        return stack[0]

    def descendants(self) -> Iterator["Span"]:
        for child in self.children:
            yield child
            yield from child.descendants()


class Unplaced(Exception):
    """The translation has no place for some markup."""


class Placement:
    """The translation is cut into tokens. A window is a range of them."""

    def __init__(self, source: Sequence[Part], translation: Sequence[Part]) -> None:
        self._source, self._text = source, plain_text(translation)
        self._offsets = list(accumulate((len(plain_text([p])) for p in source), initial=0))
        self._tokens = [token.span() for token in TOKEN.finditer(self._text)]
        words = (part for part in translation if isinstance(part, Markup))
        # By token: the words of markup.
        self._words = {
            index: next(words)
            for index, (start, _) in enumerate(self._tokens)
            if self._text[start] == OBJECT
        }

    def parts(self, sentence: Span) -> list[Part]:
        """The translation with all its markup. It also sets each span's `likeness`."""
        return self._filled(sentence, 0, len(self._tokens))

    def _filled(self, span: Span, first: int, end: int) -> list[Part]:
        windows = self._windows(span, first, end)
        # Gap i is before token i. A span with one tag also holds the gap at its open side.
        gaps = set(range(first, end + 1))
        for child, (start, stop) in windows.items():
            gaps -= set(range(start + bool(child.opening), stop + (not child.closing)))
        marks = self._marks(span, sorted(gaps), first, end, windows)
        starting = {start: child for child, (start, _) in windows.items()}

        parts: list[Part] = []
        index = first
        while index < end:
            own = marks.get(index, [])
            parts += own if index == first or plain_text(own) else self._with_space(own, index)
            if inner := starting.get(index):
                parts += filter(
                    None, [inner.opening, *self._filled(inner, *windows[inner]), inner.closing]
                )
                index = windows[inner][1]
            else:
                parts.append(self._words.get(index) or self._spelling(index, index + 1))
                index += 1
        return [*parts, *marks.get(end, [])]

    def _with_space(self, points: list[Markup], gap: int) -> list[Part]:
        """The gap's space goes on the sides of the points where the source has one."""
        space = self._space_before(gap)
        if not points:
            return [space]
        text, at = plain_text(self._source), self._offsets[self._source.index(points[0])]
        before, after = text[:at][-1:].isspace(), text[at : at + 1].isspace()
        return [space * before, *points, space * (after or not before)]

    def _windows(self, span: Span, first: int, end: int) -> dict[Span, tuple[int, int]]:
        """The surest child chooses first."""
        ranked = {child: self._ranked(child, span, first, end) for child in span.children}
        windows, taken = {}, set[int]()
        for child in sorted(ranked, key=lambda child: [-each[0] for each in ranked[child][:1]]):
            free = (each for each in ranked[child] if taken.isdisjoint(range(*each[2])))
            if not (best := next(free, None)):
                raise Unplaced
            _, child.likeness, windows[child] = best
            taken.update(range(*windows[child]))
        return windows

    def _ranked(
        self, span: Span, parent: Span, first: int, end: int
    ) -> list[tuple[float, float, tuple[int, int]]]:
        """Each window's score, its likeness to the best hint, and the window. The best is first."""
        held = self._source[span.first : span.end]
        text = plain_text(held).strip()
        if text == plain_text(self._source[parent.first : parent.end]).strip():
            return [(1, 1, (first, end))]
        words = {part for part in held if is_kind(part, "word", "term")}
        share = self._share(span.first, parent), self._share(span.end, parent)
        longest = 2 * max(len(TOKEN.findall(hint)) for hint in [text, *span.hints]) + 1
        hints, ranked = [hint.lower() for hint in [text, *span.hints]], []
        for start in range(first, end if span.opening else first + 1):
            held_words = set()
            for stop in range(start + 1, end + 1):
                if word := self._words.get(stop - 1):
                    held_words.add(word)
                is_too_long = stop - start > longest and held_words == words
                if not held_words <= words or (is_too_long and span.closing):
                    break
                if held_words == words and (span.closing or stop == end):
                    spelling = self._spelling(start, stop).lower()
                    likeness = max(ratio(spelling, hint) for hint in hints) / 100
                    left, right = ((edge - first) / (end - first) for edge in (start, stop))
                    away = abs(left - share[0]) + abs(right - share[1])
                    # Without a likeness to go by, the place in the sentence decides.
                    score = max(likeness, 0.5) - _DISTANCE_COST * away / 2
                    ranked.append((score, likeness, (start, stop)))
        return sorted(ranked, key=lambda each: -each[0])

    def _marks(
        self,
        span: Span,
        gaps: list[int],
        first: int,
        end: int,
        windows: dict[Span, tuple[int, int]],
    ) -> dict[int, list[Markup]]:
        """The span's points and breaks, by the gap that they go to. They keep their order."""
        starts = [start for start, _ in self._tokens] + [len(self._text)]
        spaces = [gap for gap in gaps if first < gap < end and self._can_break_before(gap)]
        marks: dict[int, list[Markup]] = {}
        own = {index: p for index in span.marks if isinstance(p := self._source[index], Markup)}
        breaks_left, last = sum(mark.kind == "break" for mark in own.values()), first
        for index, mark in own.items():
            breaks_left -= mark.kind == "break"
            later = [gap for gap in spaces if gap > last]
            choices = later[: max(len(later) - breaks_left, 0)]
            if mark.kind == "point":
                choices += [gap for gap in gaps if gap == last or (gap == end and not breaks_left)]
            if mark.kind == "break":  # each pair of tags stays in its cue or line, if it can
                sides = [(start, child.first < index) for child, (start, _) in windows.items()]
                faithful = [at for at in choices if all((s < at) == was for s, was in sides)]
                choices = faithful or choices
            if choices:
                wanted = starts[first] + self._share(index, span) * (starts[end] - starts[first])
                pull = mark.kind != "point"
                last = min(
                    choices, key=lambda at: abs(starts[at] - wanted) - pull * self._pause(at)
                )
                marks.setdefault(last, []).append(mark)
            elif mark.kind != "wrap":
                raise Unplaced
        return marks

    def _share(self, index: int, span: Span) -> float:
        """How far into the span this part of the source is."""
        start, end = self._offsets[span.first], self._offsets[span.end]
        return (self._offsets[index] - start) / max(end - start, 1)

    def _pause(self, gap: int) -> int:
        """How many characters it is worth moving a break, to have it after a comma."""
        return 8 if gap and self._text[self._tokens[gap - 1][0]] in ",;:" else 0

    def _can_break_before(self, index: int) -> bool:
        is_dense = re.match(f"[{DENSE_SCRIPTS}]", self._spelling(index, index + 1))
        return bool(is_dense) or self._space_before(index) == " "

    def _space_before(self, index: int) -> str:
        return self._text[self._tokens[index - 1][1] : self._tokens[index][0]]

    def _spelling(self, first: int, end: int) -> str:
        return self._text[self._tokens[first][0] : self._tokens[end - 1][1]]
