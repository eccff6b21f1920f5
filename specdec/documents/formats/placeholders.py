"""What programs' messages share: placeholders among literal text, and numbers for counts."""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import groupby

from specdec.documents.formats.source import paired, text_and_tags
from specdec.documents.formats.tag import Tag
from specdec.documents.segments import OBJECT, Markup, Part, is_kind, plain_text

# Every plural form of every language holds one of these. Models spell small numbers out, or write
# "no" for them, so the small numbers come late.
SAMPLE_NUMBERS = (*range(4, 200), 3, 2, 1, 0, 1_000_000)
NAME_OF_A_COUNT = re.compile(r"(?<!ac)count(?!r)|num|\bn\b|total", re.IGNORECASE)


def parts_of(message: Iterable[Part], escape: Callable[[str], str]) -> list[Part]:
    """Finds the tags and protected words in a message's unescaped text, and spells them escaped.

    A placeholder may be inside one, as in `<a href="%s">` or `/home/%s`.
    """
    items: list[Part | Tag] = []
    for is_text, group in groupby(message, key=lambda p: isinstance(p, str) or is_kind(p, "word")):
        run = list(group)
        items += _protected(run, escape) if is_text else run
    return paired(items, escape, lone="word")


def _protected(run: list[Part], escape: Callable[[str], str]) -> Iterator[Part | Tag]:
    run = [part.replace(OBJECT, "") if isinstance(part, str) else part for part in run]
    words = (part for part in run if isinstance(part, Markup))
    for item in text_and_tags(plain_text(run)):
        if isinstance(item, str):
            yield item
        elif item.source == OBJECT:
            yield next(words)
        else:
            first, *rest = map(escape, item.source.split(OBJECT))
            yield replace(item, source=first + "".join(next(words).source + own for own in rest))
