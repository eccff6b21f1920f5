"""SRT and WebVTT. A segment is the lines that a sentence runs over, in one cue or several.

Rolling captions show a line in several cues. Such a line is a segment by itself, so that it has the
same translation in each of them.
"""

import html
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import groupby

import regex

from specdec.documents.cancel import check_cancelled
from specdec.documents.formats import Context, Format
from specdec.documents.formats.bom import encode_with_bom
from specdec.documents.formats.cues import Cue, cues_of
from specdec.documents.formats.source import TAG, Pieces, paired, text_and_tags, tokenized
from specdec.documents.formats.tag import Tag
from specdec.documents.segments import Markup, Part, Piece, written

# A style such as {\an8}, or the time at which the next word is spoken. Automatic captions put each
# timed word in a <c>, so those tags go with the times.
_POINT = re.compile(r"(\{\\[^{}]{0,200}\}|(?:</c>)?<\d[\d:.]{4,15}>(?:<c(?:\.[\w.-]{1,99})?>)?)")
_NOTE = re.compile(r"[\u2669-\u266c\xb6\U0001f3b5\U0001f3b6]|(?<![^\s>])#(?![^\s<])")
_ORNAMENT = rf"{_POINT.pattern}|{_NOTE.pattern}|\s|\\h|&nbsp;"
_DASH = "[-\u2010\u2013\u2014](?!\\d)|>>|&gt;&gt;"
_VOICE = re.compile(r"<v(?:\.[^\s<>]*)?[ \t]([^<>]*)>")
# Files that were converted from SubStation Alpha keep its line break, \N, and its space, \h.
_CAPTION = re.compile(r"\\N|(.(?:(?!\\N|<v[ .]).)*+)")
_SPACE = re.compile(r"(?:\\h)+")
_POINT_OR_SPACE = re.compile(f"(?P<point>{_POINT.pattern})|{_SPACE.pattern}")
_MARKUP = re.compile(rf"{_POINT.pattern}|{TAG.pattern}|\\[Nh]|-->")
_SPEAKER = regex.compile(r"\p{Lu}[\w.'-]*(?: [\p{Lu}\d][\w.'-]*){0,3}: ")
_SENTENCE_END = re.compile("[.!?:\u2026\u3002\uff01\uff1f)\\]][\"'\u2019\u201d\u00bb]*\\Z")
_PUNCTUATION = re.compile("[.,;!?\u2026](?!\\w)|[\u060c\u061f\u0964\u3001\u3002\uff01\uff0c\uff1f]")
# After a longer pause, in seconds, a capital letter starts a new sentence.
_LONGEST_PAUSE = 1.5
# With more cues than this for each punctuation mark, the captions do not show their sentences.
_CUES_PER_MARK = 4
# A rolling line comes back within this many lines.
_MOST_ROWS = 8
# SRT has no escapes, so what players would take for markup gets a character that looks like it.
_SRT_MARKUP = re.compile(r"<(?![\s=]*\d)|\{(?=\\|\w:)|\\(?=[Nnh])|(?<=--)>")
_FULLWIDTH = 0xFEE0


@dataclass(slots=True)
class _Showing:
    """The indices of the first and last cue that show a caption. Repeats share this object."""

    first: int
    last: int


@dataclass(slots=True)
class _Caption:
    """A line of a cue."""

    # Where its text starts in the file.
    start: int
    text: str
    # The dash, notes and tags that are around the text.
    prefix: str
    suffix: str
    cue: int
    # Seconds from the cue before to its cue.
    pause: float
    showing: _Showing
    # The name in the cue's latest <v> tag.
    voice: str = ""

    @property
    def end(self) -> int:
        return self.start + len(self.text)

    @property
    def words(self) -> str:
        return " ".join(_SPACE.sub(" ", TAG.sub("", _POINT.sub("", self.text))).split())


def _parse(is_vtt: bool, text: str, context: Context) -> list[Piece]:
    escape = partial(html.escape, quote=False) if is_vtt else _escape_srt
    unescape, write = html.unescape if is_vtt else str, partial(written, escape=escape)
    read_text = partial(text_and_tags, unescape=unescape)
    pieces, voice = Pieces(text), ""
    captions = _captions(cues_of(text, is_vtt))
    for run in _runs(_without_repeats(captions) if context.summarizes else captions):
        items: list[Part | Tag] = []
        if context.summarizes and run[0].voice not in (voice, ""):
            items.append(f"{unescape(run[0].voice)}: ")
        voice = run[0].voice
        for before, caption in zip([None, *run], run, strict=False):
            if before:
                between = text[before.end : caption.start]
                items.append(Markup("break" if between.strip() else "wrap", between))
            items += tokenized(caption.text, _POINT_OR_SPACE, _point_or_break, read_text)
        pieces.add_segment(run[0].start, run[-1].end, paired(items, escape), write)
    return pieces.finish()


def _point_or_break(found: re.Match[str]) -> list[Part | Tag]:
    return [Markup("point" if found["point"] else "break", found[0])]


def _escape_srt(text: str) -> str:
    return _SRT_MARKUP.sub(lambda found: chr(ord(found[0]) + _FULLWIDTH), text)


def _captions(cues: Iterable[Cue]) -> Iterator[_Caption]:
    """A cue's captions come once the next cue is read, as that may repeat them."""
    shown: list[_Caption] = []
    ended = 0.0
    for index, cue in enumerate(cues):
        captions, voice = [], ""
        for line in cue.lines:
            for found in _CAPTION.finditer(line.text):
                prefix, text, suffix = _split(found[1] or "")
                voice = named[1].strip() if (named := _VOICE.search(prefix)) else voice
                start, pause = line.start + found.start(1) + len(prefix), cue.start - ended
                showing = _Showing(index, index)
                if text:
                    captions.append(
                        _Caption(start, text, prefix, suffix, index, pause, showing, voice)
                    )
        ended = cue.end
        if captions:
            _link_repeats(shown[-_MOST_ROWS:], captions[:_MOST_ROWS])
            yield from shown
            shown = captions
    yield from shown


def _split(line: str) -> tuple[str, str, str]:
    """A caption's prefix, text and suffix."""
    for outer in (f"{_ORNAMENT}|{TAG.pattern}", f"{_ORNAMENT}|{_VOICE.pattern}|</v>"):
        start = re.match(f"(?:{outer}|{_DASH})*", line).end()  # type: ignore[union-attr]
        end = len(line)
        for found in reversed(list(re.compile(outer).finditer(line, start))):
            end = found.start() if found.end() == end else end
        if not TAG.search(_POINT.sub("", line[start:end])):  # else outer tags have partners inside
            break
    return line[:start], line[start:end], line[end:]


def _link_repeats(earlier: list[_Caption], later: list[_Caption]) -> None:
    """A cue may start with the last lines of the cue before, and add words to the last of them."""
    old, new = ([f"{c.voice}:{c.words}" for c in each] for each in (earlier, later))
    for count in range(min(len(old), len(new)), 0, -1):
        if old[-count:-1] == new[: count - 1] and f"{new[count - 1]} ".startswith(f"{old[-1]} "):
            for first, repeat in zip(earlier[-count:], later, strict=False):
                repeat.showing, first.showing.last = first.showing, repeat.cue
            return


def _without_repeats(captions: Iterable[_Caption]) -> Iterator[_Caption]:
    """Each caption in the last cue that shows it, where it has all its words."""
    for caption in captions:
        if caption.cue == caption.showing.last:
            caption.showing = _Showing(caption.cue, caption.cue)
            yield caption


def _runs(captions: Iterable[_Caption]) -> Iterator[list[_Caption]]:
    """The captions of each segment."""
    runs: list[list[_Caption]] = []
    for caption in list(captions):  # a showing's last cue is known only when all cues are read
        check_cancelled()
        if not (runs and _goes_on(runs[-1][-1], caption)):
            runs.append([])
        runs[-1].append(caption)
    for run in runs:
        cues = [list(each) for _, each in groupby(run, key=lambda caption: caption.cue)]
        marks = sum(len(_PUNCTUATION.findall(caption.words)) for caption in run)
        yield from cues if len(cues) > _CUES_PER_MARK * marks else [run]


def _goes_on(before: _Caption, caption: _Caption) -> bool:
    is_same_cue, last, words = before.cue == caption.cue, before.words, caption.words
    is_rolling = any(each.showing.first < each.showing.last for each in (before, caption))
    if is_rolling and not (is_same_cue and before.showing == caption.showing):
        return False
    has_dash = re.search(_DASH, TAG.sub("", _POINT.sub("", caption.prefix)))
    if has_dash or before.voice != caption.voice or _SPEAKER.match(words):
        return False
    if _NOTE.search(before.suffix) or _NOTE.search(caption.prefix):  # a sung line ends, or starts
        return False
    is_small = words.lstrip(".\u2026 ")[:1].islower()
    if _NOTE.search(before.prefix) and not _NOTE.search(caption.suffix):
        return is_same_cue and is_small
    if is_small:
        return is_same_cue or not re.search(r"(?<!\.)[.!?]\Z", last)
    # A sign, a title or a sound has capitals or brackets, and a song is often in italics.
    if last.isupper() != words.isupper() or _SENTENCE_END.search(last):
        return False
    is_alike = ("</i>" in before.suffix) == ("<i>" in caption.prefix) and words[:1] not in "[("
    return is_same_cue or (is_alike and caption.pause <= _LONGEST_PAUSE)


def _structure(is_vtt: bool, text: str) -> object:
    """Each cue's timing and its number of paragraphs, and the markup in all the cues.

    A sentence's tags can move from cue to cue with its words.
    """
    cues, markup = [], Counter[str]()
    for cue in cues_of(text, is_vtt):
        numbers = {line.number for line in cue.lines}
        cues.append((cue.timing, sum(number - 1 not in numbers for number in numbers)))
        for line in cue.lines:
            markup.update(found[0] for found in _MARKUP.finditer(line.text))
    return cues, markup


SRT = Format(partial(_parse, False), partial(_structure, False), encode=encode_with_bom)
# Browsers read WebVTT only as UTF-8.
VTT = Format(
    partial(_parse, True), partial(_structure, True), encode=lambda _, output, __: output.encode()
)
