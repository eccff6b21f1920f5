"""Format strings: the directives and escapes of each language that an entry's flags can name."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache

from specdec.documents.formats import icu
from specdec.documents.formats.source import tokenized
from specdec.documents.segments import Markup, Part

# "50% of" holds a directive, which is kept with its word. Any other `%` is one too, if a bad one.
_PRINTF = (
    r"% [a-z]+|%(?:\([^()%]*\)|\[\d+\]|[-+ #'_=.*$:\d])*+"
    r"(?:I\d*)?(?:hh?|ll?|[jztLqZvV])?(?:<\w+>|[A-Za-z@%])|%"
)
_BRACES = r"\{(?:[^{}]|\{[^{}]*+\})*+\}|[{}]"
_TILDE = r"~(?:[-+\d,:@vV#]|'.)*+(?:/[^/\s]+/|\n\s*|.)?"
# Many extractors set no flags.
_LIKELY = r"%(?:\(\w+\)|\d+\$)?[sdiu]\b|%\d\b|\{\{ ?\w+ ?\}\}|[%$#]?\{\w*\}"
# For each format: its directives, and the characters that are doubled to stand for themselves.
_FORMATS = {
    "c objc python javascript elisp librep awk lua tcl object-pascal gfc-internal"
    " go d modula2 ocaml sh-printf": (_PRINTF, "%"),
    "boost": (rf"%\d+%|%\|[^|%]*\||%[-+ #'_=.*$\d]*+T.|{_PRINTF}", "%"),
    "gcc-internal": (
        rf"%<(?:[^%]|%[^<>])*+%>|%[<>'{{}}]|%[q+#\d$.*]*+w?l*[A-Za-z@]|{_PRINTF}",
        "%",
    ),
    "java-printf": (r"%[-#+ ,(<.$\d]*+[tT]?[A-Za-z]|%", "%"),
    "perl": (rf"%[-+ #*$\d]*+v[.*$\d]*+[A-Za-z]|{_PRINTF}", "%"),
    "php": (r"%(?:[-+ .$\d]|'.){0,20}+l?[A-Za-z]|%", "%"),
    "ruby": (rf"%[-+ #.*$\d]*+(?:\{{\w+\}}|<\w+>[-+ #.\d]*+[A-Za-z])|{_PRINTF}", "%"),
    "smalltalk ycp": (r"%\d?", "%"),
    "python-brace csharp rust c++": (_BRACES, "{}"),
    "lisp scheme": (_TILDE, "~"),
    # Apostrophes quote here.
    "java": (_BRACES, ""),
    # These have no escapes.
    "sh": (r"\$(?:\{[^${}]*\}|\w*)", ""),
    "qt": (r"%L?\d\d?", ""),
    "qt-plural": (r"%L?n", ""),
    "kde kde-kuit": (r"%\d+", ""),
    "perl-brace": (r"\{\w+\}", ""),
    # An app's catalog names no format. `$t(key)` is i18next's, and `$NAME$` a browser extension's.
    "app": (
        rf"\$t\((?:[^()]|\([^()]*+\))*+\)|\$\w+\$|{_LIKELY}|{_BRACES}"
        r"|%(?:\d+\$)?(?:,[\d.]*[df]|t[A-Za-z]\b)",
        "",
    ),
}
# These must use every value that they are given. Python's and Ruby's must unless it has a name.
_STRICT, _STRICT_IN_ORDER = {"lisp", "scheme", "lua", "qt"}, {"python", "ruby"}
# The others take their values in order.
_NAMED = re.compile(r"%\(|%\d+\$|%L?\d+%?\Z|[%#]?\{(?:\{[- ]*)?\w|\$")


@dataclass(frozen=True)
class FormatString:
    """The syntax of a kind of format string."""

    _token: re.Pattern[str]
    _doubled: str
    # The formats that flags name, which msgfmt checks.
    _names: frozenset[str]

    def read(self, source: str) -> Iterator[Part]:
        """The string's text without escapes, and its directives as words."""
        return tokenized(source, self._token, self._part)

    def escape(self, text: str) -> str:
        for character in self._doubled:
            text = text.replace(character, 2 * character)
        return icu.quoted(text) if "java" in self._names else text

    def directives(self, source: str) -> list[str]:
        """The directives, in an order that no sound translation changes."""
        found = [part.source for part in self.read(source) if isinstance(part, Markup)]
        return sorted(found, key=lambda each: each if _NAMED.match(each) else "")

    def may_replace(self, singular: str, plural: str) -> bool:
        """Whether msgfmt takes the singular's directives for a form that serves one number."""
        own, wanted = self.directives(singular), self.directives(plural)
        if not self._names or "app" in self._names or own == wanted:
            return True
        if self._names & _STRICT or len(own) + 1 != len(wanted):
            return False
        if all(_NAMED.match(each) and not re.match(r"%\d+\$", each) for each in wanted):
            return set(own) <= set(wanted)
        return own == wanted[:-1] and not self._names & _STRICT_IN_ORDER

    def _part(self, found: re.Match[str]) -> Iterable[Part]:
        if not found["escape"]:
            return [Markup("word", found[0])]
        return [icu.unquoted(found[0]) if found[0][0] == "'" else found[0][0]]


@lru_cache(maxsize=64)
def format_string(flags: frozenset[str]) -> FormatString:
    names = frozenset(
        name
        for name in " ".join(_FORMATS).split()
        if flags & {f"{name}-format", f"possible-{name}-format"}
    )
    own = [syntax for group, syntax in _FORMATS.items() if names & set(group.split())]
    doubled = "".join(dict.fromkeys("".join(characters for _, characters in own)))
    escapes = [re.escape(2 * character) for character in doubled]
    escapes += ["''|'(?:[^']|'')*+'?"] * ("java" in names)
    # A lone `%` is a directive only if no other of the entry's formats has a use for it.
    directives = [directive for directive, _ in reversed(own)] or [_LIKELY]
    pattern = "|".join([f"(?P<escape>{'|'.join(escapes) or '(?!)'})", *directives])
    return FormatString(re.compile(pattern), doubled, names)
