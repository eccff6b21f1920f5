"""What a template's tags do. A page may be the source of Jinja, Liquid, Go, Handlebars or PHP."""

import re
from typing import Literal

from specdec.documents.formats.tag import names

# value: it prints something within a sentence. statement: no word may move across it.
Use = Literal["value", "statement", "comment"]

_COMMENT = re.compile(r"\{#|\{\{-? ?(?:!|/\*)|<%(?:#|--)|\{%-?\s*(?:#|comment\b)")
_STATEMENT = re.compile(
    r"\{\{[-~]?\s*(?:[#/^<>%]|\$\w+\s*:?=(?!=)|(?:if|else|end|range|with|define|block)(?![\w.]))"
    r"|<%(?![=-])|<\?(?!=|php\s+(?:echo|print|(?:esc_html)?_e|the_\w+|bloginfo)\b)"
)
_NAME = re.compile(r"\{%[-+]?\s*(\w*)")
# Most tags in `{% %}` steer the template, but these print.
_PRINTING = names(
    "trans translate t url static link post_url now cycle firstof echo widthratio templatetag cite"
)
# The body is no HTML, or is the value of a block or variable whose name says that it is no prose.
_CODE = re.compile(
    r"\{%[-+]?\s*(?:(comment|doc|highlight|schema|javascript|stylesheet|style)\b"
    r"|(block|capture|set)\s+(?:\w*(?:class|classes|url|href|path|attrs|attributes|type|lang|slug)"
    r"|(?:\w*_)?id)\s*-?%\})"
)


def use_of(tag: str) -> Use:
    if _COMMENT.match(tag):
        return "comment"
    if name := _NAME.match(tag):
        return "value" if name[1] in _PRINTING else "statement"
    return "statement" if _STATEMENT.match(tag) else "value"


def end_of_code(text: str, start: int, end: int, limit: int) -> int:
    """Where the template's tag in this range ends, with its body if that is no prose."""
    if not (found := _CODE.match(text, start, end)):
        return end
    name = found[1] or found[2]
    following = re.compile(rf"\{{%[-+]?\s*(?:(end){name}\b[^%]{{0,80}}%\}}|{name}\b)").search(
        text, end, limit
    )
    if following and following[1] and (found[1] or "<" not in text[end : following.start()]):
        return following.end()
    return end
