"""Split a summary into sentences for ROUGE-Lsum, by rules, as NLTK's splitter needs a download."""

import re

# Pegasus writes its line breaks as <n>.
_MARKED_BREAK = re.compile(r"[\t\n]|<n>")
_CLOSERS = "\"')]\u2019\u201d\u00bb"
_OPENERS = "\"'`([\u2018\u201c\u00ab"
# Capitals are no clue in lower-cased summaries, so these never end a sentence.
_ABBREVIATION = re.compile(
    r"(?:[a-z]\.)+"
    r"|(?:mr|mrs|ms|dr|prof|st|mt|jr|sr|gen|col|lt|sgt|capt|gov|sen|rep|rev|vs|inc|corp|ltd|co"
    r"|jan|feb|aug|sept|oct|nov|dec)\.",
    re.IGNORECASE,
)


def split_sentences(text: str) -> list[str]:
    """At tabs, newlines and <n> if any stands between words, and else after `.`, `!` and `?`."""
    marked = [part.strip() for part in _MARKED_BREAK.split(text) if part.strip()]
    if len(marked) != 1:
        return marked
    sentences: list[list[str]] = [[]]
    for word in marked[0].split():
        sentences[-1].append(word)
        if _ends_sentence(word):
            sentences.append([])
    return [" ".join(words) for words in sentences if words]


def _ends_sentence(word: str) -> bool:
    word = word.rstrip(_CLOSERS).lstrip(_OPENERS)
    return (
        word.endswith((".", "!", "?"))
        and not word.endswith("..")
        and not _ABBREVIATION.fullmatch(word)
    )
