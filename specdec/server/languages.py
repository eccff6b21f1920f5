"""A model's languages as clients name them, and which of them a text is in."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

from babel import Locale
from typing_extensions import TypedDict  # pydantic refuses that of Python 3.11

from specdec.documents.formats.source import TAG
from specdec.documents.lexicon import language_identifier
from specdec.errors import SpecDecError
from specdec.loaders.tasks import Tasks, iso_code

# A text's start is enough to tell its language by.
_SAMPLE = 2000
# Only a text this long and this clear is refused for being in a language that the model lacks.
_SHORTEST_JUDGED, _SURE = 40, 90
# Below this confidence, as for a word or two, the usual source is the better guess.
_LIKELY = 50


class Language(TypedDict):
    code: str
    name: str
    targets: list[str]


class Detection(TypedDict):
    language: str
    # In percent.
    confidence: float


class Languages:
    def __init__(self, tasks: Tasks, defaults: Mapping[str, Any]) -> None:
        self._tasks = tasks
        language_identifier()  # or the first requests would each load a copy, side by side
        own = list(dict.fromkeys([*tasks.sources, *tasks.targets]))
        # Two scripts of one language have the same ISO code, so they keep the model's codes.
        shared = Counter(map(iso_code, own))
        self._codes = {code: code if shared[iso_code(code)] > 1 else iso_code(code) for code in own}
        # The pair that the command's flags name, as far as they do.
        pair = tasks.direction(defaults.get("source_lang"), defaults.get("target_lang"))[:2]
        pair = tasks.pair_for(defaults.get("prefix")) or pair
        self.default_source, self.default_target = (self._codes.get(own or "") for own in pair)

    def listed(self) -> list[Language]:
        """The model's languages. A model that is not told its source also lists `auto`."""
        listed = [
            Language(code=code, name=_name(code), targets=self._targets(own))
            for own, code in self._codes.items()
        ]
        if self._tasks.targets and not self._tasks.sources:
            targets = [self._codes[own] for own in self._tasks.targets]
            listed.append(Language(code="auto", name="Any language", targets=targets))
        return sorted(listed, key=lambda language: language["name"])

    def source_of(self, text: str, target: str) -> Detection:
        """The likeliest among the model's sources, or the target if the text is in that already."""
        ranked, sources = detect(text), set(map(iso_code, self._tasks.sources))
        best = ranked[0]
        is_sure = best["confidence"] >= _SURE
        if is_sure and best["language"] == iso_code(target):
            return best
        fitting = [each for each in ranked if each["language"] in sources] or ranked
        if fitting[0] is not best and is_sure and len(text) >= _SHORTEST_JUDGED:
            raise SpecDecError(f"the text is in {best['language']}, and {self._tasks.describe()}")
        usual = [
            each for each in fitting if each["language"] == iso_code(self.default_source or "en")
        ]
        return (fitting if fitting[0]["confidence"] >= _LIKELY else usual or fitting)[0]

    def _targets(self, source: str) -> list[str]:
        tasks = self._tasks
        return [
            self._codes[target]
            for target in (tasks.targets if source in tasks.sources else ())
            if target != source and (not tasks.prefixes or (source, target) in tasks.prefixes)
        ]


def detect(text: str) -> list[Detection]:
    """All languages, the likeliest first."""
    ranked = language_identifier().rank(TAG.sub(" ", text)[:_SAMPLE].encode(errors="replace"))
    return [Detection(language=code, confidence=round(100 * share, 1)) for code, share in ranked]


def _name(code: str) -> str:
    english, detail = Locale("en"), code.partition("_")[2]
    name = english.languages.get(iso_code(code), code)
    return f"{name} ({english.scripts.get(detail, detail)})" if detail else name
