"""Move a corrected paragraph from one copy of a file to another.

Office numbers links, pictures and notes anew at each save, so the paragraph's XML cannot be copied.
"""

from dataclasses import replace

from specdec.documents.formats.office.runs import Inline, Writer
from specdec.documents.formats.office.styles import Style
from specdec.documents.segments import Part, Segment, assemble, segments_of


def carried(segment: Segment, earlier: Segment) -> str | None:
    """`earlier`'s words and formatting, with `segment`'s markup. None if the two do not match."""
    writer, old = segment.write, earlier.write
    if not (isinstance(writer, Writer) and isinstance(old, Writer)):
        return None if isinstance(writer, Writer) or isinstance(old, Writer) else earlier.source
    partners = _partners(segment) | _partners(earlier)
    matches, left = _matches(segment, earlier)
    if (styles := _styles(writer, old)) is None:
        return None
    new: dict[Part, Part | None] = {}
    for part in earlier.parts:
        if not isinstance(part, Inline) or part in new:
            continue
        if part.identity is None:
            new[part] = replace(part, style=styles.get(part.style, part.style))
        elif part not in matches and not _is_optional(part):
            return None
        elif part.kind == "open":
            match = matches.get(part)
            # Without a match, the pair only carries the style of its words.
            new[part] = replace(match or Inline("open", ""), style=styles[part.style])
            new[partners[part]] = partners[match] if match else Inline("close", "")
        elif part not in matches:
            new[part] = None
        elif (filled := _with_inner(matches[part], part)) is None:
            return None
        else:
            new[part] = filled
    if not all(map(_is_optional, left)):
        return None
    parts = [own for part in earlier.parts if (own := new.get(part, part)) is not None]
    before = [replace(p, style=writer.plain) if p.kind == "open" else p for p in left]
    after = [partners[part] for part in reversed(left) if part.kind == "open"]
    return replace(writer, plain=styles[old.plain])([*before, *parts, *after])


def _styles(writer: Writer, old: Writer) -> dict[Style, Style] | None:
    """The new style for each of the earlier. A style that the corrector added stays."""
    new, earlier = (
        [own.plain, *(p.style for p in own.parts if isinstance(p, Inline) and p.kind == "open")]
        for own in (writer, old)
    )
    # On a slide, a link is a part of its style.
    links = [[*dict.fromkeys(style for style in own if style.is_link)] for own in (earlier, new)]
    if len(links[0]) != len(links[1]):
        return None
    alike = {style.emphasis: style for style in reversed(new)}
    found = {style: alike.get(style.emphasis, style) for style in earlier}
    return found | {style: style for style in new} | dict(zip(*links, strict=True))


def _is_optional(part: Inline) -> bool:
    """Whether no reader sees it. A corrector's tracked changes are thus accepted."""
    return not part.source or part.source.startswith("<del")


def _matches(segment: Segment, earlier: Segment) -> tuple[dict[Inline, Inline], list[Inline]]:
    """The new markup for each of the earlier, and the new markup that is left over."""
    left, wanted = (
        [p for p in each.parts if isinstance(p, Inline) and p.identity is not None]
        for each in (segment, earlier)
    )
    matches = {}
    # Another program may spell the same link or picture differently.
    for key in (lambda p: (p.kind, p.identity), lambda p: (p.kind, p.source[:4] or id(p))):
        for part in wanted:
            match = next((each for each in left if key(each) == key(part)), None)
            if match and part not in matches:
                matches[part] = match
                left.remove(match)
    return matches, left


def _partners(segment: Segment) -> dict[Inline, Inline]:
    stack, partners = [], {}
    for part in segment.parts:
        if isinstance(part, Inline) and part.kind == "open":
            stack.append(part)
        elif isinstance(part, Inline) and part.kind == "close":
            partners[stack.pop()] = part
    return partners


def _with_inner(part: Inline, earlier: Inline) -> Inline | None:
    """A text box or a picture with the earlier one's texts."""
    own, old = (list(segments_of(each.inner)) for each in (part, earlier))
    if not own:
        return part
    texts = {new: text for new, was in zip(own, old, strict=False) if (text := carried(new, was))}
    is_whole = len(own) == len(old) == len(texts)
    return replace(part, source=assemble(part.inner, texts)) if is_whole else None
