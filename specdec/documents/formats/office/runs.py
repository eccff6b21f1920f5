"""From a paragraph's runs to a segment's parts, and from a translation's parts to runs.

A file has no tags around words: it is a row of runs, each with all its formatting. The commonest
formatting is taken for plain, and each stretch that differs from it gets a pair of tags.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby, pairwise
from typing import NamedTuple, TypeAlias

import regex

from specdec.checks import DENSE_SCRIPTS
from specdec.documents.formats.office.styles import Style
from specdec.documents.formats.source import BASES, tokenized
from specdec.documents.segments import Kind, Markup, Part, cut, is_kind, plain_text
from specdec.documents.spans import with_protected_words

_WORD = regex.compile(f"(?:(?![{DENSE_SCRIPTS}])\\w|(?<=\\w)['\u2019](?=\\w))+")
_ORDINAL = re.compile(r"\d+(?:st|nd|rd|th)")
# Longer raised text is a remark.
_LONGEST_RAISED = 12
# What sets columns and lines apart. Excel spells a control character as in _x000D_.
_GAP = re.compile(r" {0,2}(?:[\t\r\n]| {3}|_x000[9AaDd]_)(?:\s|_x000[9AaDd]_)*+")

# Spells text as runs in a style.
Spell: TypeAlias = Callable[[str, Style], str]


@dataclass(frozen=True, eq=False, slots=True)
class Inline(Markup):
    """Markup that the file spells as `xml`. Its `source` is a short form, for people to read."""

    xml: str = ""
    # For an opening tag: the style of the text in it.
    style: Style = Style()  # noqa: RUF009
    # What tells it from its like in another copy of the file. None if it refers to nothing.
    identity: str | None = None


class Run(NamedTuple):
    text: str
    style: Style


class Group(NamedTuple):
    """Something around runs, such as a link."""

    opening: Inline
    items: Sequence["Item"]
    closing: Inline


Item: TypeAlias = Run | Inline | Group


@dataclass(frozen=True)
class Writer:
    spell: Spell
    plain: Style
    # The source's parts. Markup that is not among them has its translated XML as its `source`.
    parts: Sequence[Part]

    def __call__(self, parts: Sequence[Part]) -> str | None:
        out, text, styles = [], "", [self.plain]
        for part in [*parts, Inline("point", "")]:
            if not isinstance(part, Inline):
                text += part if isinstance(part, str) else part.source
                continue
            is_filled = part.inner and part not in self.parts
            out += [
                self.spell(text, styles[-1]) * bool(text),
                part.source if is_filled else part.xml,
            ]
            text = ""
            if part.kind == "open":
                styles.append(part.style)
            elif part.kind == "close":
                styles.pop()
        return "".join(out)


def writer_of(items: Sequence[Item], spell: Spell) -> Writer:
    return Writer(spell, *_parts(items, spell))


def text_of(items: Sequence[Item]) -> str:
    own = (text_of(i.items) if isinstance(i, Group) else getattr(i, "text", "") for i in items)
    return "".join(own)


def _parts(items: Sequence[Item], spell: Spell) -> tuple[Style, list[Part]]:
    """The plain style, and the parts."""
    settled: list[Item] = []
    for is_text, stretch in groupby(items, key=lambda i: isinstance(i, Run) or _is_mark(i)):
        run = list(stretch)
        settled += _settled(run, spell) if is_text else run
    plain = _plain_style([item for item in settled if isinstance(item, Run)])
    settled = [own for item in settled for own in _with_code(item, plain, spell)]
    parts: list[Part] = []
    for style, pairs in groupby(_styled(settled, plain), key=lambda pair: pair[0]):
        own = [part for _, item in pairs for part in _parts_of(item, plain, spell)]
        parts += own if style == plain else _tagged(own, style)
    return plain, list(_with_gaps(parts))


def _plain_style(runs: list[Run]) -> Style:
    """The style that leaves the fewest pairs of tags, and then the fewest words in them."""
    inked = [run for run in runs if run.text.strip() and not run.style.is_code]
    stretches, sizes = Counter[Style](), Counter[Style]()
    for style, own in groupby(inked, key=lambda run: run.style):
        stretches[style] += 1
        sizes[style] += sum(len(run.text) for run in own)
    spaces = runs[0].style if runs and not runs[0].style.is_code else Style()
    return max(sizes, key=lambda style: (stretches[style], sizes[style]), default=spaces)


def _styled(items: list[Item], plain: Style) -> Iterator[tuple[Style, Item]]:
    """What is no run belongs to a style only if that is on both its sides."""
    waiting: list[Item] = []
    last = plain
    for item in items:
        if not isinstance(item, Run):
            waiting.append(item)
            continue
        yield from ((last if last == item.style else plain, each) for each in waiting)
        yield item.style, item
        waiting, last = [], item.style
    yield from ((plain, each) for each in waiting)


def _tagged(parts: list[Part], style: Style) -> list[Part]:
    if not (text := plain_text(parts)).strip():
        return parts
    before, held, after = cut(parts, [(len(text) - len(text.lstrip()), len(text.rstrip()))])
    # A tag of a group must not be parted from its partner.
    if any(is_kind(part, "open", "close") for part in before + after):
        before, held, after = [], parts, []
    opening = Inline("open", f"<{style.tag}>", style=style)
    return [*before, opening, *held, Inline("close", f"</{style.tag}>"), *after]


def _with_gaps(parts: list[Part]) -> Iterator[Part]:
    """A picture parts the words on its two sides, as a line break does."""
    for before, part, after in zip(["", *parts], parts, [*parts[1:], ""], strict=False):
        if isinstance(part, Inline) and part.source.startswith("<image"):
            edges = plain_text([before])[-1:], plain_text([after])[:1]
            part = (
                replace(part, kind="break", is_hard=True) if all(map(str.isalnum, edges)) else part
            )
        yield part


def _parts_of(item: Item, plain: Style, spell: Spell) -> Iterator[Part]:
    if isinstance(item, Inline):
        yield from [item, _second_break()] if item.source.startswith("\t") else [item]
    elif isinstance(item, Group):
        style, parts = _parts(item.items, spell)
        yield from [replace(item.opening, style=style), *parts, item.closing]
    elif item.style != plain and item.text.isspace() and len(item.text) > 2:  # a line to fill in
        yield Inline("break", item.text, is_hard=True, xml=spell(*item))
    else:
        yield from tokenized(item.text, _GAP, _breaks, with_protected_words)


def _breaks(gap: re.Match[str]) -> list[Markup]:
    return [Markup("break", gap[0], is_hard=True), *[_second_break()] * ("\t" in gap[0])]


def _second_break() -> Markup:
    """A tab ends a sentence even before a small letter, as two breaks in a row do."""
    return Markup("break", "", is_hard=True)


def _is_mark(item: Item) -> bool:
    """Whether nothing shows, as for a bookmark, which may then be within a word."""
    return isinstance(item, Inline) and item.kind == "point" and not item.source


def _with_code(item: Item, plain: Style, spell: Spell) -> list[Item]:
    if not (isinstance(item, Run) and item.text.strip()):
        return [item]
    is_typed = "Courier" in item.style.font and "Courier" not in plain.font
    return _as_one([item], spell) if item.style.is_code or is_typed else [item]


def _settled(items: list[Item], spell: Spell) -> Iterator[Item]:
    """The same text in as few runs as can be, with no edge of a run and no mark within a word."""
    text, styles, marks = "", list[Style](), dict[int, list[Item]]()
    for item in items:
        if isinstance(item, Run):
            text += item.text
            styles += [item.style] * len(item.text)
        else:
            marks.setdefault(len(text), []).append(item)
    edges = {at for at in range(1, len(text)) if styles[at] is not styles[at - 1]}
    edges = {at for at in edges if styles[at] != styles[at - 1]}
    for word in _WORD.finditer(text) if edges or marks else ():
        start, end = word.span()
        for at in filter(marks.__contains__, range(end - 1, start, -1)):
            marks[end] = marks.pop(at) + marks.get(end, [])
        if not edges.isdisjoint(range(start + 1, end)):
            _unify(styles, start, end, is_ordinal=bool(_ORDINAL.fullmatch(word[0])))
    for space in re.finditer(r"(?<=\S) {1,2}(?=\S)", text) if edges else ():
        start, end = space.span()
        if styles[start - 1] == styles[end]:
            styles[start:end] = [styles[end]] * (end - start)
    cuts = sorted({0, len(text), *marks})
    for start, end in pairwise([*cuts, len(text)]):
        yield from marks.get(start, ())
        runs = []
        for style, same in groupby(styles[start:end]):
            runs.append(Run(text[start : (start := start + len(list(same)))], style))
        yield from _with_formulas(runs, spell)


def _unify(styles: list[Style], start: int, end: int, is_ordinal: bool) -> None:
    """A word gets the style of most of its letters, unless each style has a meaning."""
    own = styles[start:end]
    if is_ordinal and not own[0].position:
        styles[start:end] = [own[0]] * len(own)
    elif not any(style.position or style.is_code or style.is_link for style in set(own)):
        styles[start:end] = [Counter(own).most_common(1)[0][0]] * len(own)


def _with_formulas(runs: list[Run], spell: Spell) -> list[Item]:
    """A raised or lowered run makes one word with its base, as in H2O, or else is a footnote."""
    items: list[Item] = []
    formula: list[Run] = []
    for run in [*runs, Run("", Style())]:
        if (position := run.style.position) and 0 < len(run.text.strip()) <= _LONGEST_RAISED:
            last = items[-1] if items and not formula else None
            if isinstance(last, Run) and (base := BASES[position].search(last.text[-40:])):
                items[-1] = last._replace(text=last.text.removesuffix(base[0]))
                formula.append(last._replace(text=base[0]))
            if formula:
                formula.append(run)
            else:
                items += _as_one([run], spell, "point")
            continue
        if formula:
            rest = re.sub(r"\A\w*", "", run.text)
            formula.append(run._replace(text=run.text.removesuffix(rest)))
            if not (run := run._replace(text=rest)).text and formula[-1].text:
                continue
            items += _as_one(formula, spell)
            formula = []
        items.append(run)
    return [item for item in items if not isinstance(item, Run) or item.text]


def _as_one(runs: list[Run], spell: Spell, kind: Kind = "word") -> list[Item]:
    """The runs as one piece of markup, apart from a space at either end."""
    before, after = [], []
    if (first := runs[0]).text.startswith(" "):
        before, runs[0] = [Run(" ", first.style)], Run(first.text[1:], first.style)
    if (last := runs[-1]).text.endswith(" "):
        after, runs[-1] = [Run(" ", last.style)], Run(last.text[:-1], last.style)
    xml = "".join(spell(*run) for run in runs if run.text)
    return [*before, Inline(kind, text_of(runs), xml=xml), *after]
