"""A page's front matter, in YAML or TOML. A few of its values are text, and one is the language."""

import json
import re
import tomllib
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import yaml

from specdec.documents.formats import Context
from specdec.documents.formats.source import LINE_END, Pieces, paired, text_and_tags
from specdec.documents.segments import Field

_TEXTS = ("title", "subtitle", "linktitle", "description", "summary", "abstract")
_FRONT_MATTER = re.compile(
    r"(---|\+\+\+)[ \t]*(?=[\r\n])(.*?[\r\n])(?:\1|\.\.\.)[ \t]*(?=[\r\n]|\Z)", re.DOTALL
)
_KEY = re.compile(r"(?:\s|#.*)*+[\w-]+ *[:=]")
# A string, or the start of a table, whose keys are not the page's.
_TOML_ENTRY = re.compile(
    r"""(?<=[\r\n])[ \t]*(?:\[|([\w.-]+)[ \t]*=[ \t]*"""
    r'''("""(?:[^\\]|\\.)*?"{3,5}|\'\'\'.*?'{3,5}|"(?:[^"\\]|\\.)*"|'[^']*'))''',
    re.DOTALL,
)
_BLOCK_SCALAR = re.compile(r"[|>][^\r\n]*(\r\n?|\n)\s*?([ ]+)(?=\S)")
# A line of a value, with the lines that it runs on in.
_PARAGRAPH = re.compile(r"\S(?:.|\n(?=[^\W\d]))*")


class Value(NamedTuple):
    key: str
    text: str
    start: int
    end: int


class FrontMatter(NamedTuple):
    end: int = 0
    is_toml: bool = False
    # None if the front matter is malformed.
    values: tuple[Value, ...] | None = ()

    @classmethod
    def of(cls, text: str) -> "FrontMatter":
        if not (found := _FRONT_MATTER.match(text)):
            return cls()
        is_toml = found[1] == "+++"
        with suppress(yaml.YAMLError, tomllib.TOMLDecodeError, RecursionError, ValueError):
            values = (_toml_values if is_toml else _yaml_values)(found[2], found.start(2))
            own = tuple(each for each in values if each.key in (*_TEXTS, "lang"))
            return cls(found.end(), is_toml, own)
        # Without a key, it is text between two rules.
        return cls(found.end(), is_toml, None) if _KEY.match(found[2]) else cls()

    def add_to(self, pieces: Pieces, context: Context) -> None:
        text, at = pieces.text, 0
        if self.values is None and not context.summarizes:
            pieces.miss(0, self.end)
            return
        for value in () if context.summarizes else self.values or ():
            pieces.keep(at, value.start)
            quote, at = partial(self._quoted, text[value.start : value.end], value.text), value.end
            if value.key == "lang":
                pieces.replace(value.start, at, quote(context.target_lang or value.text))
                continue
            inner = Pieces(value.text, pieces.line_at(value.start))
            for each in _PARAGRAPH.finditer(value.text):
                parts = paired(text_and_tags(each[0].replace("\n", " ")), lone="word")
                inner.add_segment(*each.span(), parts)
            pieces.replace(value.start, at, Field(inner.finish(), quote))
        pieces.keep(at, self.end)

    def _quoted(self, source: str, old: str, new: str) -> str:
        """The new value, quoted in the source's style if that style can spell it."""
        if new == old:
            return source
        if block := _BLOCK_SCALAR.match(source):
            breaks = block[1] * (1 + (source[0] == ">")) + block[2]
            own = block[0] + re.sub(r"\n+", breaks, new.strip())
        elif source[0] == "'":
            own = "'" + (new if self.is_toml else new.replace("'", "''")) + "'"
        else:
            own = "" if source[0] == '"' else new
        with suppress(yaml.YAMLError, tomllib.TOMLDecodeError, RecursionError, ValueError):
            read = tomllib.loads(f"a = {own}") if self.is_toml else yaml.safe_load(f"a: {own}\n")
            if read == {"a": new} and (block or not LINE_END.search(own)):
                return own
        return json.dumps(new, ensure_ascii=False)


def _yaml_values(body: str, offset: int) -> Iterator[Value]:
    root = yaml.compose(body, yaml.SafeLoader)
    if root is not None and not isinstance(root, yaml.MappingNode):
        raise ValueError("no mapping")
    for key, node in root.value if root else ():
        start, end = node.start_mark.index, node.end_mark.index
        # An alias has the place of its anchor, which comes earlier.
        if node.tag.endswith(":str") and start >= key.end_mark.index and isinstance(key.value, str):
            source = body[start:end].rstrip()
            bare = re.sub(r"\A(?:[&!]\S*\s+)+", "", source)
            end = offset + start + len(source)
            yield Value(key.value.lower(), node.value, end - len(bare), end)


def _toml_values(body: str, offset: int) -> Iterator[Value]:
    table = tomllib.loads(LINE_END.sub("\n", body))
    for found in _TOML_ENTRY.finditer(body):
        if not found[1]:
            return
        if isinstance(text := table.get(found[1]), str):
            yield Value(found[1].lower(), text, offset + found.start(2), offset + found.end(2))
