"""Protected spans: what must come back from the model as it went in, and the stand-ins for it."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, count, islice

from specdec.checks import DENSE_SCRIPTS
from specdec.documents.segments import OBJECT, Markup, Part, cut, is_kind, plain_text
from specdec.documents.sentences import Range

# The lengths are bounded, so that a search takes linear time.
_PROTECTED = re.compile(
    r"""
    \\?(?<!`)(?P<ticks>`{1,3})(?![\w%.-]{1,60}'\W)[^`\n]{1,300}(?P=ticks)  # code, but no `quote'
    | (?P<entity>&\#?\w{1,10};)
    | (?<![\w.+-])[\w.+-]{1,64}@[\w-]{1,63}(?:\.[\w-]{1,63}){1,8}       # an e-mail address
    | \b(?i:[a-z][a-z0-9+]{1,15}://|mailto:|www\.                       # a URL
      | (?<![.-])(?=(?:[\w-]{1,63}\.){1,4}(?:(?:com|org|net|edu|gov|io)\b|[a-z]{2,6}/)))
      (?:(?!&(?:quot|nbsp|[lg]t|[lr][sd]quo|\#\w+);)
      [^\s<>"()\[\]\u2018-\u201f\u3000-\u303f\uff00-\uff1f]|\([^\s()]{0,200}\)|\[\w{0,60}\]){1,2000}
      (?<![.,;:!?'\u00bb])
    | (?<![^\s("'])(?:[.@]|--)[A-Za-z][\w-]{0,60}\w                     # .env, @user, --flag
    | \{\{[^{}\n]{0,200}\}\} | \{%[^{}\n]{0,200}%\}                     # templates
    | [$%\#\\]?\{(?:[^{}\s]|\{\w{0,40}\}){0,100}\} | \{[\w.!]{0,40}:[^{}\n]{1,12}\}
    | \{\w{1,40},(?:[^{}]|\{(?:[^{}]|\{[^{}]{0,60}\}){0,300}\}){0,300}\}  # ICU
    | %% | %<\w{1,60}>[a-z]?
    | (?<![0-9])%(?:\([\w.-]{1,60}\)|\d{1,2}\$)?[-+\#0']?(?:\d{1,3}|\*)?(?:\.(?:\d{1,3}|\*))?
      (?:hh?|ll?|[zjtL])?[a-zA-Z@]                                      # printf
    | %\d{1,2}\b | (?<!\w)\$[A-Za-z_]\w{1,60}\b                         # Qt, and the shell
    | \x1b\[[\d;]{0,20}m | [\x01-\x08\x0e-\x1f\ufffc]                   # colours, and control codes
    """,
    re.VERBOSE,
)
# It is kept whole, though it holds text.
ICU_CHOICE = re.compile(r"\{\w+,\s*(?:plural|select)")
# These take their values in order, or are a template's statements, so they cannot trade places.
_POSITIONAL = re.compile(r"%[^(%$]*[a-zA-Z@]|\{(?:[:!%][^}]*)?\}")

_WORD = re.compile(f"[{DENSE_SCRIPTS}]|[^\\s{OBJECT}{DENSE_SCRIPTS}]+")
_EDGE_PUNCTUATION = ".,;:!?\"'()\u2018\u2019\u201c\u201d"
# A tokenizer may read these as something else: `</s>` as the end, and "m²" as "m2".
_MISREAD = re.compile("<\\S+>|[\u00b2\u00b3\u00b9\u00bc-\u00be\u2070-\u209f\u2122\u2150-\u215e]")
_NUMBER = re.compile(r"\d+(?:[.,:'\u00a0\u202f]\d+)*")
# For a vocabulary that lacks the typographic ones.
_PLAIN_PUNCTUATION = {
    "\u2018\u2019": "'",
    "\u201c\u201d\u201e": '"',
    "\u2010\u2011\u2013\u2014": "-",
}


def with_protected_words(source: str, unescape: Callable[[str], str] = str) -> list[Part]:
    """A stretch of a file as text and words: its placeholders, URLs, addresses and `code`."""
    parts: list[Part] = []
    at = 0
    for found in _PROTECTED.finditer(source):
        if not found["entity"] or unescape(found[0]) == found[0]:
            parts += [unescape(source[at : found.start()]), Markup("word", found[0])]
            at = found.end()
    parts.append(unescape(source[at:]))
    # An entity can spell the character that stands for a word.
    return [p.replace(OBJECT, "") if isinstance(p, str) else p for p in parts if p]


def punctuation_table(can_read: Callable[[str], bool]) -> dict[int, str]:
    """For `str.translate`: plain marks for the typographic ones that the model cannot read."""
    return {
        ord(mark): plain
        for marks, plain in _PLAIN_PUNCTUATION.items()
        for mark in marks
        if not can_read(mark)
    }


def unreadable_words(text: str, can_read: Callable[[str], bool]) -> Iterator[tuple[Range, str]]:
    """Each one's range and spelling. Neighbours count as one."""
    if can_read(text.replace(OBJECT, " ")) and not _MISREAD.search(text):
        return
    ranges: list[list[int]] = []
    for found in _WORD.finditer(text):
        word, start = found[0], found.start()
        if can_read(word) and not _MISREAD.search(word):
            continue
        bare = word.strip(_EDGE_PUNCTUATION)
        if bare and can_read(word.replace(bare, " ", 1)):
            word, start = bare, start + word.index(bare)
        if ranges and not text[ranges[-1][1] : start].strip():
            ranges[-1][1] = start + len(word)
        else:
            ranges.append([start, start + len(word)])
    yield from (((start, end), text[start:end]) for start, end in ranges)


def numbers(text: str) -> Iterator[tuple[Range, str]]:
    return ((found.span(), found[0]) for found in _NUMBER.finditer(text))


def with_terms(
    parts: Sequence[Part], find: Callable[[str], Iterable[tuple[Range, str]]]
) -> list[Part]:
    """`find` gives ranges of the plain text, and what the translation is to have for each."""
    found = dict(find(plain_text(parts)))
    pieces = cut(parts, found)
    for index, spelling in zip(range(1, len(pieces), 2), found.values(), strict=True):
        markup = [p for p in pieces[index] if is_kind(p, "open", "close", "point", "break")]
        opening = next((i for i, p in enumerate(markup) if not is_kind(p, "open")), len(markup))
        pieces[index] = [*markup[:opening], Markup("term", spelling), *markup[opening:]]
    return list(chain.from_iterable(pieces))


@dataclass(frozen=True)
class StandIns:
    """What the model reads in the place of a sentence's words of markup."""

    words: dict[str, Markup]

    @classmethod
    def choices(cls, parts: Sequence[Part]) -> Iterator["StandIns"]:
        """Names such as X1, which suit most grammar, then numbers, which models copy best."""
        text = plain_text(parts)
        words = [p for p in parts if isinstance(p, Markup) and p.reading == OBJECT]
        letter = next((each for each in "XYZQ" if not re.search(rf"{each}\d", text)), "X")
        lettered = (f"{letter}{number}" for number in count(1))
        numbered = (str(number) for number in count(417, 31) if str(number) not in text)
        for names in (lettered, numbered):
            own = cls(dict(zip(islice(names, len(words)), words, strict=True)))
            if own.restored(own.spelled(parts)) is not None:  # it may run into a digit
                yield own

    def spelled(self, parts: Iterable[Part]) -> str:
        """The plain text of some of the sentence's parts, with its stand-ins."""
        names: dict[Part, str] = {word: name for name, word in self.words.items()}
        return " ".join(plain_text(names.get(part, part) for part in parts).split())

    def hidden(self, text: str) -> str:
        """With `OBJECT` for each stand-in."""
        return OBJECT.join(self._split(text)[::2])

    def restored(self, text: str) -> list[Part] | None:
        """None unless each stand-in is there exactly once, and in an order that is allowed."""
        pieces = self._split(text)
        if sorted(pieces[1::2]) != sorted(self.words):
            return None
        ordered = [n for n, word in self.words.items() if _POSITIONAL.fullmatch(word.source)]
        if [name for name in pieces[1::2] if name in ordered] != ordered:
            return None
        return [self.words[p] if index % 2 else p for index, p in enumerate(pieces) if p]

    def _split(self, text: str) -> list[str]:
        """Every second piece is a stand-in."""
        names = "|".join(rf"(?<!\d){name}" if name.isdecimal() else name for name in self.words)
        return re.split(rf"({names})(?!\d)", text) if names else [text]
