"""How much of an unfinished output's text is safe to show."""

import re

# Detokenizers close up spaces and replace escapes, as in "do n ' t" and "it &apos;s". None
# reaches back further than two words, or than this many characters.
_LAST_TWO_WORDS = re.compile(r"(\s*\S+)?\s+\S*\s*\Z|\A\S*\Z")
_REACH = 12


def settled_text(text: str) -> str:
    """The start of it that no later token can change."""
    text = text.rstrip("\ufffd")  # a character whose bytes are not all there yet
    tail = _LAST_TWO_WORDS.search(text[-_REACH:])
    return text[: len(text) - len(tail[0])] if tail else text
