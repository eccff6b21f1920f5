"""Split summaries into sentences for ROUGE-Lsum. Rules avoid the download that NLTK needs."""

import re

# Pegasus writes its line breaks as <n>.
_MARKED_BREAK = re.compile(r"[\t\n]|<n>")
_PRESPLIT_SHARE = 0.9
_CLOSERS = "\"')]\u2019\u201d\u00bb"
_OPENERS = "\"'`([\u2018\u201c\u00ab"
# Summaries may be in lower case, so capitals are no help: these abbreviations never end a sentence.
_ABBREVIATION = re.compile(
    r"(?:[a-z]\.)+"
    r"|(?:mr|mrs|ms|dr|prof|st|mt|jr|sr|gen|col|lt|sgt|capt|gov|sen|rep|rev|vs|inc|corp|ltd|co"
    r"|jan|feb|aug|sept|oct|nov|dec)\.",
    re.IGNORECASE,
)


def split_sentences(texts: list[str]) -> list[list[str]]:
    """Each text's sentences: between its tabs, newlines or <n>, or else by its punctuation."""
    marked = [[p.strip() for p in _MARKED_BREAK.split(text) if p.strip()] for text in texts]
    # If most texts have marked breaks, the few without any are single sentences.
    if sum(len(parts) > 1 for parts in marked) > _PRESPLIT_SHARE * sum(map(bool, marked)):
        return marked
    return [_by_punctuation(parts[0]) if len(parts) == 1 else parts for parts in marked]


def _by_punctuation(text: str) -> list[str]:
    sentences: list[list[str]] = [[]]
    for word in text.split():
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
