"""The served models, and which of them translate a pair of languages or summarize."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

from typing_extensions import TypedDict  # pydantic refuses that of Python 3.11

from specdec.api import Generator
from specdec.documents.summary import Summarizer
from specdec.errors import SpecDecError, option
from specdec.server.codes import Tag, client_codes, is_language, matches, name_of, standard
from specdec.server.detection import Detection, detect

AUTO = "auto"
_PIVOT = "en"
# A server with more pairs than this does not list them in an error.
_MOST_LISTED = 12
# The options of each way to decode.
_WAYS = {
    "beam": ["beam", "length_penalty", "early_stopping"],
    "sample": ["sample", "temperature", "top_k", "top_p", "seed", "lenience"],
    "beta": ["beta", "tau"],
}
_LANGUAGES = ("source_lang", "target_lang")


class Language(TypedDict):
    code: str
    name: str
    targets: list[str]


class Model:
    def __init__(self, generator: Generator, defaults: Mapping[str, Any]) -> None:
        """`defaults` are the keywords of `generate` that the command's flags have set."""
        self.generator, self.defaults = generator, defaults
        self.name, self.tasks = generator.checkpoint.name, generator.checkpoint.tasks
        # The model's codes, by those of clients.
        self.sources, self.targets = map(client_codes, (self.tasks.sources, self.tasks.targets))

    @property
    def has_one_task(self) -> bool:
        """Whether the model translates, but lists no languages."""
        has_other_task = self.tasks.summarization or self.tasks.reads_prefix
        return not self.targets and ("prefix" in self.defaults or not has_other_task)

    @property
    def summarizes(self) -> bool:
        return bool(self.tasks.summarization) or not (self.targets or self.tasks.reads_prefix)

    def targets_from(self, source: str) -> list[str]:
        """A model that is not told its source has its targets under `AUTO`."""
        if source not in (self.sources or [AUTO]):
            return []
        pairs, own = self.tasks.prefixes, self.sources.get(source)
        return [
            code
            for code, target in self.targets.items()
            if code != source and (not pairs or (own, target) in pairs)
        ]

    def options(self, **given: Any) -> dict[str, Any]:
        """The command's options, overridden by a client's. A way to decode cancels the others."""
        given = {name: value for name, value in given.items() if value is not None}
        options = dict(self.defaults)
        if chosen := given.keys() & _WAYS:
            ended = [name for way in _WAYS if way not in chosen for name in _WAYS[way]]
            ended += _WAYS["beam"] * (given.get("beam") == 1)
            ended += _WAYS["sample"] * (given.get("sample") is False)
            options = {name: value for name, value in options.items() if name not in ended}
        if "target_lang" in given and self.tasks.prefixes:
            options.pop("prefix", None)  # the languages choose T5's prefix
        return options | given

    def summarizer(self, **given: Any) -> Summarizer:
        ended = [*_LANGUAGES, *["prefix"] * bool(self.tasks.summarization)]
        return self.generator.summarizer(self.options(**given) | dict.fromkeys(ended))


class Leg(NamedTuple):
    """One model's part of a translation. A language that the model does not list is empty."""

    model: Model
    source: str = ""
    target: str = ""

    def options(self, **given: Any) -> dict[str, Any]:
        source, target = self.model.sources.get(self.source), self.model.targets.get(self.target)
        target = target and standard(target)
        return self.model.options(source_lang=source, target_lang=target, **given)


# No legs for a text that is in its target language already, and two through English.
Route = tuple[Leg, ...]


class Models:
    """Where several models would do, the first is taken."""

    def __init__(
        self, models: Sequence[Model], source: str | None = None, target: str | None = None
    ) -> None:
        """The languages are the command's defaults."""
        self.all = models
        self._legs: dict[str, dict[str, Leg]] = {}
        for model in models:
            for code in model.sources or [AUTO] * bool(model.targets):
                legs = self._legs.setdefault(code, {})
                for each in model.targets_from(code):
                    legs.setdefault(each, Leg(model, code * (code != AUTO), each))
        # All codes that some model writes.
        self.targets = dict.fromkeys(code for model in models for code in model.targets)
        # All codes that some model reads or writes.
        self.codes = dict.fromkeys(code for m in models for code in [*m.sources, *m.targets])
        self.one_task = None if self.codes else next((m for m in models if m.has_one_task), None)
        # A model that does nothing else is likely to be the best at it.
        able = (model for model in models if model.summarizes)
        self.summarizing = min(able, key=_has_other_tasks, default=None)
        if pair := models[0].tasks.pair_for(models[0].defaults.get("prefix")):
            source, target = pair
        self.default_source = source and next(iter(matches(source, self._legs)), None)
        self.default_target = target and next(iter(matches(target, self.targets)), None)
        self._sources_for = lru_cache(maxsize=256)(self._find_sources)

    @cached_property
    def listed(self) -> list[Language]:
        """With a model that is not told its source, the list also has `auto`."""
        names = {code: name_of(code) for code in self.codes}
        names |= {AUTO: "Any language"} if AUTO in self._legs else {}
        return [
            Language(code=code, name=names[code], targets=sorted(self._routes_from(code)))
            for code in sorted(names, key=names.__getitem__)
        ]

    @cached_property
    def usual_pair(self) -> tuple[str, str] | None:
        """The command's languages, completed to a pair that is served."""
        sources = [*filter(None, [self.default_source]), _PIVOT, *self._legs]
        pairs = [(source, target) for source in sources for target in self._routes_from(source)]
        return min(pairs, key=lambda pair: pair[1] != self.default_target, default=None)

    def route(self, source: str, target: str) -> Route:
        """Raises SpecDecError if no model has the pair, and no two make it."""
        if (route := self.find_route(source, target)) is not None:
            return route
        self.check_target(target)
        raise SpecDecError(f"no model translates {source[:20]!r} to {target!r}: {self._offer()}")

    def find_route(self, source: str, target: str) -> Route | None:
        if self.one_task and is_language(target) and (source == AUTO or is_language(source)):
            return () if Tag.of(source).short == Tag.of(target).short else (Leg(self.one_task),)
        sources, targets = matches(source, self.codes), matches(target, self.codes)
        if sources and sources[:1] == targets[:1]:
            return ()
        origins = [*sources, *[AUTO] * (source == AUTO or is_language(source))]
        routes = (route for origin in origins for route in self._routes(origin, targets))
        return next(routes, None)

    def check_target(self, target: str) -> None:
        if not (is_language(target) if self.one_task else matches(target, self.codes)):
            raise SpecDecError(
                f"{option('target_lang')} {target[:20]!r} is not served: {self._offer()}"
            )

    def detect(self, text: str) -> list[Detection]:
        served = () if AUTO in self._legs else self.codes
        return detect(text, served, self.default_source or _PIVOT)

    def source_of(self, text: str, target: str) -> Detection:
        """The likeliest of the target and its sources, unless the text is clearly in another."""
        sources, usual = self._sources_for(target), self.default_source or _PIVOT
        best, *others = detect(text, sources, usual)
        # Leaving a text as it is takes more evidence than translating it.
        is_doubtful = best["confidence"] < 50 and not matches(target, [usual])
        return others[0] if others and is_doubtful and matches(target, [best["language"]]) else best

    def _find_sources(self, target: str) -> list[str]:
        if self.find_route(AUTO, target):
            return []
        sources = [code for code in self.codes if self.find_route(code, target) is not None]
        # If nothing translates to the target, a text must not pass for being in that language.
        return sources if sources[1:] else list(self.codes)

    def _routes(self, source: str, targets: Sequence[str]) -> Iterator[Route]:
        legs, onward = self._legs.get(source, {}), self._legs.get(_PIVOT, {})
        for target in targets:
            if target in legs:
                yield (legs[target],)
            elif _PIVOT in legs and target in onward and target != source:
                yield legs[_PIVOT], onward[target]

    def _routes_from(self, source: str) -> list[str]:
        return [target for target in self.codes if any(self._routes(source, [target]))]

    def _offer(self) -> str:
        if self.one_task:
            return "give ISO codes, such as en"
        pairs = [f"{each['code']} to {code}" for each in self.listed for code in each["targets"]]
        if len(pairs) > _MOST_LISTED:
            return "see /languages"
        return f"there is {', '.join(pairs)}" if pairs else "no model of this server translates"


def _has_other_tasks(model: Model) -> tuple[bool, bool]:
    return not model.tasks.summarization, bool(model.targets)


def defaults_for(generator: Generator, defaults: Mapping[str, Any]) -> dict[str, Any]:
    """For one of several models: the command's languages hold only if the model has that pair."""
    try:
        generator.checkpoint.tasks.direction(*map(defaults.get, _LANGUAGES))
    except SpecDecError:
        return {name: value for name, value in defaults.items() if name not in _LANGUAGES}
    return dict(defaults)
