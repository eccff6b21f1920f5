"""The server's glossaries, by target language, and the field for a request's glossary."""

import os
from collections.abc import Sequence
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, StringConstraints
from pydantic_core import from_json

from specdec.documents.glossary import Glossary
from specdec.errors import SpecDecError, option
from specdec.server.codes import is_language, matches
from specdec.server.models import Models

_MOST_TERMS, _LONGEST_TERM = 10_000, 200
_Term = Annotated[str, StringConstraints(max_length=_LONGEST_TERM)]


def _from_form(value: Any) -> Any:
    return from_json(value) if isinstance(value, str) else value


Terms = Annotated[
    dict[_Term, _Term],
    Field(max_length=_MOST_TERMS, description="terms and their translations; in a form, as JSON"),
    BeforeValidator(_from_form),
]


def size_of(terms: dict[str, str]) -> int:
    return sum(map(len, [*terms, *terms.values()]))


def read_glossaries(arguments: Sequence[str], models: Models) -> dict[str, Glossary]:
    """By the target's code. That is empty for a model that lists no languages."""
    glossaries: dict[str, Glossary] = {}
    for argument in arguments:
        for code, path in _paths(argument, models).items():
            if code in glossaries:
                raise SpecDecError(f"there are two glossaries for {code or 'the model'}")
            glossaries[code] = Glossary.of(path)
    return glossaries


def _paths(argument: str, models: Models) -> dict[str, str]:
    flag, targets = f"{option('glossary')} {argument}", list(models.targets)
    code, _, path = argument.partition("=")
    if path and is_language(code):
        if not (found := matches(code, targets)):
            raise SpecDecError(f"{flag}: no model lists {code} as a target")
        return {found[0]: path}
    if "{lang}" in argument:
        paths = {code: argument.replace("{lang}", code) for code in targets}
        if not (paths := {code: path for code, path in paths.items() if os.path.exists(path)}):
            raise SpecDecError(f"{flag}: there is no such file for any target language")
        return paths
    if models.one_task:
        return {"": argument}
    if not (models.default_target or len(targets) == 1):
        raise SpecDecError(f"{flag}: name its target language, as in de={argument}")
    return {models.default_target or targets[0]: argument}
