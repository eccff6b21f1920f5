"""Models have seen little text in capitals, so such text is put in the usual case."""

from collections.abc import Callable
from dataclasses import replace
from itertools import chain

import regex

from specdec.documents.lexicon import WORD, Lexicon
from specdec.documents.segments import Markup, Part, cut, is_kind, plain_text

# Fewer words in capitals, among others, are acronyms or keywords.
_RUN = regex.compile(r"(?<![\w'\u2019])\p{Lu}++(?:[ ,'\u2019-]{1,2}\p{Lu}++\b){2,}+")
# A word this frequent is no name, even if both languages have it.
_FUNCTION_WORD = 2e-4


def in_usual_case(
    parts: list[Part], lexicon: Lexicon
) -> tuple[list[Part], Callable[[list[Part]], list[Part]]]:
    """A sentence without its capitals, and a function that restores them in the translation."""

    def count(text: str) -> int:
        return sum(len(word) > 2 and lexicon.needs_translating(word) for word in WORD.findall(text))

    def lowered(found: regex.Match) -> str:
        is_plain = lexicon.needs_translating(word := found[0].lower())
        is_plain |= lexicon.frequency(word) > _FUNCTION_WORD or len(word) == 1
        return word if is_plain and word != "i" else word.capitalize()

    def calmed(own: list[Part], opens_sentence: bool) -> list[Part]:
        own = [WORD.sub(lowered, part) if isinstance(part, str) else part for part in own]
        for index, part in enumerate(own if opens_sentence else ()):
            if isinstance(part, str) and WORD.search(part):
                own[index] = WORD.sub(lambda word: word[0].capitalize(), part, 1)
            if regex.search(r"[\w\ufffc]", plain_text([part])):
                break
        return own

    text = plain_text(parts)
    if text.isupper() and count(text):
        return calmed(parts, True), lambda translation: list(map(_upper, translation))

    # A pair of tags with no text finds the translation of each run.
    runs = [run.span() for run in _RUN.finditer(text) if count(run[0]) > 1]
    pieces, marks = cut(parts, runs), set[Part]()
    for index, (start, _) in enumerate(runs):
        if not any(is_kind(part, "open", "close") for part in pieces[2 * index + 1]):
            opening, closing = Markup("open", ""), Markup("close", "")
            pieces[2 * index + 1] = [opening, *calmed(pieces[2 * index + 1], not start), closing]
            marks |= {opening, closing}

    def restored(translation: list[Part]) -> list[Part]:
        own, is_inside = [], False
        for part in translation:
            if part in marks:
                is_inside = not is_inside
            else:
                own.append(_upper(part) if is_inside else part)
        return own

    return (list(chain.from_iterable(pieces)) if marks else parts), restored


def _upper(part: Part) -> Part:
    if isinstance(part, str):
        return part.upper()
    return replace(part, source=part.source.upper()) if part.kind == "term" else part
