"""Menu accelerators: the `&` of `Sea&rch` or the `_` of `Save _As`, which marks a label's key."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from specdec.documents.formats.source import TAG
from specdec.documents.segments import Markup, Part

# A whole word of letters with a marker in it. `&amp;` is an entity.
_MARKED = re.compile(
    r"""(?<![^\s(/\ufffc-])(?P<before>[^\W\d_]*+)(?P<marker>[&_~])(?P<after>[^\W_]++)"""
    r"""(?![^\s.,:!?+)"'/\u2019\u201d\u2026\ufffc-]|\.\w)"""
)
# On the Zipf scale, how much rarer than its rarer half a word may be. Identifiers seldom begin with
# a capital or a lone letter, so such a word has more leeway.
_LEEWAY, _MORE_LEEWAY = 0.8, 3.5


@dataclass(frozen=True)
class Accelerator:
    marker: str
    # The marked word, with the marker in it.
    word: str

    @classmethod
    def of(cls, message: str) -> "Accelerator | None":
        text = TAG.sub(" ", message).strip()
        found = [each for each in _MARKED.finditer(text) if _is_marked(each)]
        if len(found) != 1 or message.count(found[0][0]) != 1:
            return None
        return cls(found[0]["marker"], found[0][0])

    def removed(self, text: str) -> str:
        """A doubled marker stands for itself."""
        text = text.replace(self.word, self.word.replace(self.marker, ""))
        return text.replace(f" {2 * self.marker} ", f" {self.marker} ")

    def escape(self, text: str) -> str:
        return text.replace(self.marker, 2 * self.marker)

    def placed(self, parts: Sequence[Part]) -> list[Part]:
        """Mark the source's key if the translation has that letter, or else a typable letter."""
        key, mark = self.word.partition(self.marker)[2][0], Markup("point", self.marker)
        for letter in (rf"\b{key}", key, r"\b[a-z]", "[a-z]", "[\u00c0-\u024f\u0370-\u06ff]"):
            # A marker would be misread after a doubled marker.
            pattern = re.compile(f"(?<!{self.marker})(?=\\w){letter}", re.IGNORECASE)
            for index, part in enumerate(parts):
                if isinstance(part, str) and (found := pattern.search(part)):
                    halves = part[: found.start()], mark, part[found.start() :]
                    return [*parts[:index], *halves, *parts[index + 1 :]]
        # Scripts with no key for each letter add the source's, before any closing dots.
        last = parts[-1] if isinstance(parts[-1], str) else ""
        text = last.rstrip(".:\u2026\uff1a ")
        before = parts[:-1] if last else parts
        return [*before, text, "(", mark, f"{key.upper()})", last[len(text) :]]


def _is_marked(found: re.Match[str]) -> bool:
    """Whether the word has an accelerator. `R&D`, `snake_case` and `_exit` have none."""
    before, after, message = found["before"], found["after"], found.string
    if not before and found["marker"] == "&":
        return True
    if not before:
        is_label = message[0].isupper() and not (message[-1] == "." and message[-2] != ".")
        return after[0].isupper() or (is_label and after[0].isalpha())
    if not (after.isalpha() and after.islower()):
        return False
    from wordfreq import zipf_frequency

    whole, first, rest = (zipf_frequency(each, "en") for each in (before + after, before, after))
    if not whole:
        return before.istitle() and not rest
    leeway = _MORE_LEEWAY if before.istitle() or len(before) == 1 else _LEEWAY
    return whole + leeway > min(first, rest)
