"""A model's languages as clients name them, and which of them a text is in."""

from collections import Counter
from functools import cache

from babel import Locale
from py3langid.langid import MODEL_FILE, LanguageIdentifier
from typing_extensions import TypedDict  # pydantic refuses that of Python 3.11

from specdec.errors import SpecDecError
from specdec.loaders.tasks import Tasks, iso_code

# A text's start is enough to tell its language by.
_SAMPLE = 2000
# Only a text this long and this clear is refused for being in a language that the model lacks.
_SHORTEST_JUDGED, _SURE = 40, 90


class Language(TypedDict):
    code: str
    name: str
    targets: list[str]


class Detection(TypedDict):
    language: str
    # In percent.
    confidence: float


class Languages:
    def __init__(self, tasks: Tasks) -> None:
        self._tasks = tasks
        own = list(dict.fromkeys([*tasks.sources, *tasks.targets]))
        # Two scripts of one language have the same ISO code, so they keep the model's own.
        shared = Counter(map(iso_code, own))
        self._codes = {code: code if shared[iso_code(code)] > 1 else iso_code(code) for code in own}

    def listed(self) -> list[Language]:
        """A model that is not told its source has `auto` as that."""
        names = Locale("en").languages
        listed = [
            Language(code=code, name=names.get(code, code), targets=self._targets(own))
            for own, code in self._codes.items()
        ]
        if self._tasks.targets and not self._tasks.sources:
            targets = [self._codes[own] for own in self._tasks.targets]
            listed.append(Language(code="auto", name="Any language", targets=targets))
        return sorted(listed, key=lambda language: language["name"])

    def source_of(self, text: str) -> Detection:
        """The likeliest among the model's sources."""
        ranked, sources = detect(text), set(map(iso_code, self._tasks.sources))
        best = ranked[0]
        own = next((each for each in ranked if each["language"] in sources), best)
        if own is not best and len(text) >= _SHORTEST_JUDGED and best["confidence"] >= _SURE:
            raise SpecDecError(f"the text is in {best['language']}, and {self._tasks.describe()}")
        return own

    def _targets(self, source: str) -> list[str]:
        tasks = self._tasks
        return [
            self._codes[target]
            for target in (tasks.targets if source in tasks.sources else ())
            if target != source and (not tasks.prefixes or (source, target) in tasks.prefixes)
        ]


def detect(text: str) -> list[Detection]:
    """All languages, the likeliest first."""
    ranked = _identifier().rank(text[:_SAMPLE].encode(errors="replace"))
    return [Detection(language=code, confidence=round(100 * share, 1)) for code, share in ranked]


@cache
def _identifier() -> LanguageIdentifier:
    return LanguageIdentifier.from_model_file(MODEL_FILE, norm_probs=True)
