"""Which of a server's languages a text is in."""

from collections import Counter
from collections.abc import Collection

from typing_extensions import TypedDict  # pydantic refuses that of Python 3.11

from specdec.documents.formats.source import TAG
from specdec.documents.lexicon import language_identifier
from specdec.server.codes import Tag, matches

# A text's start is enough to tell its language by.
SAMPLE = 2000
# Only a text this long and this clear is said to be in a language that the server lacks.
_SHORTEST_JUDGED, _SURE = 40, 0.9
# A word or two fit many languages, so the usual source counts as this many times as likely.
_USUAL_WEIGHT = 20
_NO_LANGUAGE = "zxx"


class Detection(TypedDict):
    language: str
    # In percent.
    confidence: float


def detect(text: str, served: Collection[str], usual: str) -> list[Detection]:
    """The served languages, the likeliest first. A text that is clearly in another gets that.

    If `served` is empty, all languages are.
    """
    text = TAG.sub(" ", text[: 16 * SAMPLE])[:SAMPLE]
    shares: Counter[str] = Counter()
    for code, share in language_identifier().rank(text.encode(errors="replace")):
        if code != _NO_LANGUAGE:
            shares[_chinese(text) if code == "zh" else Tag.of(code).short] += share
    by_language = {Tag.of(code).language: code for code in served}
    # py3langid gives no script and no region, so any variety of a language will do.
    own = {code: share for code, share in shares.items() if Tag.of(code).language in by_language}
    [(best, share)] = shares.most_common(1)
    if served and best not in own and share >= _SURE and len(text) >= _SHORTEST_JUDGED:
        return [_detection(best, share)]
    usual = Tag.of(usual).language

    def weight(code: str) -> float:
        return shares[code] * (_USUAL_WEIGHT if Tag.of(code).language == usual else 1)

    ranked = sorted(own if served else shares, key=weight, reverse=True)[:3]
    return [
        _detection(
            [*matches(code, served), by_language.get(Tag.of(code).language, code)][0], shares[code]
        )
        for code in ranked
    ] or [_detection(next(iter(served)), 0)]


def _detection(code: str, share: float) -> Detection:
    return Detection(language=code, confidence=round(100 * share, 1))


def _chinese(text: str) -> str:
    """Each script has a character set that lacks the characters peculiar to the other script."""
    simplified, traditional = (len(text.encode(name, "ignore")) for name in ("gb2312", "big5"))
    return "zh-Hant" if traditional > simplified else "zh-Hans"
