"""A call's translations and summaries, as every route makes and counts them."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from specdec.documents.formats import Document
from specdec.documents.pivot import PivotTranslator
from specdec.documents.result import Decode, DocumentResult
from specdec.documents.translation import Translator
from specdec.errors import SpecDecError
from specdec.server.models import AUTO, Leg, Model, Models, Route
from specdec.server.service import Call


class Translation:
    """The translator for a route with one or two legs."""

    def __init__(
        self,
        call: Call,
        route: Route,
        terms: Mapping[str, str],
        decoders: Sequence[Decode] = (),
        **options: Any,
    ) -> None:
        """`decoders` replaces the call's, with one for each leg."""
        self._call, self._route = call, route
        *earlier, self.decode = decoders or [call.decoder(leg.model) for leg in route]
        glossary = call.service.glossary(route[-1].target, terms)
        *first, last = (
            leg.model.generator.translator(leg.options(**options), glossary) for leg in route
        )
        self.translator: Translator = PivotTranslator(first[0], earlier[0], last) if first else last

    def of(self, documents: Sequence[Document]) -> list[DocumentResult]:
        results = self.translator.translate_all(documents, self.decode)
        models = "+".join(leg.model.name for leg in self._route)
        pair = self._route[0].source, self._route[-1].target
        self._call.service.metrics.count_texts(models, *pair, results)
        return results

    def of_text(self, text: str) -> DocumentResult:
        return self.of([self.translator.parse(text, "text")])[0]


def route_for(
    models: Models, source: str | None, target: str | None, sample: Callable[[], str]
) -> Route:
    """A language that is left out is the command's. Failing that, the source is detected."""
    if not (target := target or models.default_target):
        if (
            len(models.targets) != 1
        ):  # the model has one task, or its translator says what is missing
            return (Leg(models.one_task or models.all[0]),)
        [target] = models.targets
    if (source := source or models.default_source or AUTO) != AUTO:
        return models.route(source, target)
    models.check_target(target)
    return detected_route(models, models.source_of(sample(), target)["language"], target)


def detected_route(models: Models, source: str, target: str) -> Route:
    if (route := models.find_route(source, target)) is None:
        raise SpecDecError(f"the text is in {source}, and no model translates that to {target}")
    return route


def summary(
    call: Call,
    model: Model | None,
    text: str,
    format: str = "text",
    decode: Decode | None = None,
    **options: Any,
) -> DocumentResult:
    if not model:
        raise SpecDecError("no model of this server summarizes")
    summarizer = model.summarizer(**options)
    result = summarizer.summarize(summarizer.parse(text, format), decode or call.decoder(model))
    call.service.metrics.count_texts(model.name, "", "summary", [result])
    return result
