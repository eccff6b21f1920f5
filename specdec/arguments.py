"""From the lists that the Python API takes to one `Input` for each text."""

from collections.abc import Iterable, Iterator, Mapping, Set
from itertools import repeat
from typing import Any

from specdec.errors import SpecDecError
from specdec.io.reading import ROW_OPTIONS, Input

_PLURALS = {"hint": "hints", "target_prefix": "prefixes"}

# A single value for all texts, or a value for each text.
ForEach = str | Iterable[str | None] | None


def is_list_like(value: object) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping | Set)


def check_is_list(method: str, texts: object) -> None:
    if not is_list_like(texts):
        raise SpecDecError(
            f"{method} takes a list of strings, not a {type(texts).__name__}; "
            "put a single text in a list"
        )


def inputs_of(
    texts: Iterable[str],
    source_lang: ForEach,
    target_lang: ForEach,
    hint: ForEach,
    keywords: Mapping[str, Any],
) -> tuple[Iterator[Input], dict[str, Any]]:
    """Split the keywords: a list gives each input a value, and the others are shared."""
    check_is_list("generate", texts)
    shared = {**keywords, "source_lang": source_lang, "target_lang": target_lang}
    columns = {k: iter(shared.pop(k)) for k in ROW_OPTIONS if is_list_like(shared.get(k))}
    columns["hint"] = iter(hint) if hint is not None and is_list_like(hint) else repeat(hint)
    return _rows(texts, columns), shared


def _rows(texts: Iterable[str], columns: Mapping[str, Iterator[Any]]) -> Iterator[Input]:
    ended: Any = object()
    for number, text in enumerate(texts, start=1):
        row = {name: next(column, ended) for name, column in columns.items()}
        if short := [name for name, value in row.items() if value is ended]:
            count = f"{number - 1} {_PLURALS.get(short[0], 'languages')}"
            raise SpecDecError(f"{short[0]} has {count}, but there are more texts")
        yield Input(f"input {number}", text, **row, number=number - 1)
    for name, column in columns.items():
        if not isinstance(column, repeat) and next(column, ended) is not ended:
            kind = _PLURALS.get(name, "languages")
            raise SpecDecError(f"{name} has more {kind} than there are texts")
