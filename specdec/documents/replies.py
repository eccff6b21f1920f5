"""Mend what a model is known to get wrong in a sentence, and say what is still wrong."""

import re
from collections.abc import Callable, Set

from specdec.checks import new_numbers, text_warnings
from specdec.documents.letters import GAP, Speller
from specdec.documents.measures import with_source_units
from specdec.documents.rounds import Reply

# White space, and what no format can hold: control characters, a BOM and `OBJECT`.
_SPACE = re.compile("[ \x00-\x1f\x7f-\x9f\u2028\u2029\ufeff\ufffc]+")
# What models learned from the headings and lists of official documents.
_NUMBERING = re.compile(r"\(?\d+(?:(?:\.\d+)+\.?|\)) (?=[^\W\d])")
# After a name, a number with a point is a version or a section, and gets no decimal comma.
_VERSION = re.compile(r"(?:[Vv]ersion|(?<=\w )[A-Z]\w+) (\d+\.\d+)\b")
# A translation may have digits for any of these.
_ENGLISH_NUMBER = re.compile(
    r"""\b(?:zero|one|two|three|four|five|six|seven|eight|nine|ten|eleven|twelve|\w+teen
    |(?:twen|thir|for|fif|six|seven|eigh|nine)t(?:y|ie)|hundred|thousand|\w+illion|dozen|first|second
    |third|fifth|eighth|ninth|twelfth|once|twice|double|triple|half|quarter|couple|decade|centur(?:y|ie)
    |fortnight|week|noon|midday|midnight|square|cubic|dioxide|[ap]\.?m|(?-i:[IVX]{2,}))(?:th)?s?\b
    |\d(?:[ap]\.?m|[km]|bn|s)\b""",
    re.IGNORECASE | re.VERBOSE,
)


class Mender:
    def __init__(
        self, source_lang: str | None, target_lang: str | None, can_write: Callable[[str], bool]
    ) -> None:
        self._languages, self._speller = (source_lang, target_lang), Speller(target_lang, can_write)

    def reply(self, source: str, output: str, warnings: Set[str]) -> Reply:
        """`output` has U+FFFD for the unknown token, and `warnings` are its codes."""
        text = self._speller.restored(_SPACE.sub(" ", output).strip())
        if (numbering := _NUMBERING.match(text)) and new_numbers(source, numbering[0]):
            text = text[numbering.end() :]
        for version in _VERSION.findall(source):
            text = re.sub(rf"\b{version.replace('.', ',')}\b", version, text)
        text, lacks_currency = with_source_units(source, text, *self._languages)
        found = set(warnings)
        if text != output:
            found = found - {"changed_numbers"} | text_warnings(source, text, is_translation=True)
        if GAP not in text:
            found.discard("unknown_in_output")
        if lacks_currency:
            found.add("changed_units")
        # Only in English can we tell that the source did not spell the number out.
        if self._languages[0] == "en" and new_numbers(source, text):
            found |= set() if _ENGLISH_NUMBER.search(source) else {"changed_numbers"}
        return Reply(text, frozenset(found))
