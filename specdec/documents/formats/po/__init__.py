"""gettext catalogs. Only entries without a translation are filled in, and they are marked fuzzy."""

from collections.abc import Iterator, Sequence
from functools import partial

from specdec.documents.formats import Context, Format
from specdec.documents.formats.messages import JAVA_CHOICE, Dialect, sphinx
from specdec.documents.formats.messages.plurals import Count, source_of
from specdec.documents.formats.po import header
from specdec.documents.formats.po.entries import Entry, entries_of, quoted
from specdec.documents.formats.source import Pieces, line_end_of
from specdec.documents.segments import Field, Missed, Piece, Segment, leaves_of

# Here a translation is the translators' names.
_CREDITS = {"translator-credits", "translator_credits", "Your names", "Your emails"}


def parse(text: str, context: Context) -> list[Piece]:
    pieces, newline = Pieces(text), line_end_of(text)
    entries = list(entries_of(text, context.encoding or "utf-8"))
    if context.is_output:
        return _translations(pieces, entries)
    top = next((entry for entry in entries if entry.is_header), None)
    old = "".join(top.translations.values()) if top else ""
    new = header.completed(old, [entry for entry in entries if entry is not top], context)
    if not any(map(_is_wanted, entries)):
        return pieces.finish()
    forms, fields = header.plural_forms(new), f"msgstr {quoted(new, newline, width=0)}"
    if not top:
        pieces.replace(0, 0, f'msgid ""{newline}{fields}{newline}{newline}')
    for entry in entries:
        if entry is top and new != old:
            pieces.replace(*entry.translations_range, fields)
        elif _is_wanted(entry):
            _fill(pieces, entry, forms, context.target_lang, newline)
    return pieces.finish()


def _translations(pieces: Pieces, entries: Sequence[Entry]) -> list[Piece]:
    """A field for each entry, from its flags on. Other comments change with the source code."""
    for entry in entries:
        if not entry.is_header:
            marks = entry.comments_of("#,") + entry.comments_of("#|")
            at = min((line.start for line in marks), default=entry.start)
            start, end = entry.translations_range
            source, texts = pieces.text[start:end], list(entry.translations.values())
            own = Segment(source, texts, pieces.line_at(start)) if entry.is_translated else source
            key = repr((entry.values.get("msgctxt"), entry.values["msgid"]))
            pieces.replace(at, end, Field([pieces.text[at:start], own], str, key=key))
    return pieces.finish()


def structure(text: str) -> object:
    """Each entry's keys, and whether `msgfmt` and the program would accept its translations."""
    found = []
    for entry in entries_of(text):
        if not entry.is_header:
            keys = [entry.values.get(key) for key in ("msgctxt", "msgid", "msgid_plural")]
            found.append((keys, not entry.is_translated or _is_sound(entry)))
    return found


def _dialect_of(entry: Entry) -> Dialect:
    flags, msgid = entry.flags, entry.values["msgid"]
    is_rst = entry.is_from_rst or sphinx.is_used_in(msgid) or "rst-text" in flags
    return Dialect.of(msgid, flags, is_rst)


def _is_sound(entry: Entry) -> bool:
    dialect = _dialect_of(entry)

    def shape(text: str) -> object:
        return dialect.syntax_of(text), text.startswith("\n"), text.endswith("\n")

    allowed = [shape(text) for key, text in entry.values.items() if key.startswith("msgid")]
    return all(text and shape(text) in allowed for text in entry.translations.values())


def _is_wanted(entry: Entry) -> bool:
    msgid = entry.values["msgid"]
    if entry.is_translated or not msgid or msgid in _CREDITS:
        return False
    # Sphinx puts a paragraph on one line, so a message with more is a block of code.
    return not (entry.is_from_rst and ("\n" in msgid or msgid.startswith(">>> ")))


def _fill(
    pieces: Pieces, entry: Entry, forms: Sequence[Sequence[int]], language: str | None, newline: str
) -> None:
    """One field reaches from the flags to the last msgstr, so that all of it changes or none."""
    dialect, line = _dialect_of(entry), entry.lines["msgid"][0].number
    (at, mark), (start, end) = _fuzzy_mark(entry, newline), entry.translations_range
    filled: list[Piece] = []
    for key, source, count in _sources(entry, dialect, forms):
        inner = dialect.parse(source, line, language, count)
        if JAVA_CHOICE.search(source) or any(isinstance(p, Missed) for p in leaves_of(inner)):
            pieces.replace(entry.start, end, Missed(pieces.text[entry.start : end], line))
            return
        filled += [newline, f"{key} ", Field(inner, partial(quoted, newline=newline))]
    whole = [mark, pieces.text[at:start], *filled[1:]]
    pieces.replace(at, end, Field(whole, str, fallback=pieces.text[at:end]))


def _fuzzy_mark(entry: Entry, newline: str) -> tuple[int, str]:
    """The offset at which to mark the entry as fuzzy, and the text to insert there."""
    if "fuzzy" in entry.flags:
        return entry.start, ""
    if flags := entry.comments_of("#,"):
        # msgfmt reads only the last line of flags.
        return flags[-1].start + flags[-1].text.index(","), ", fuzzy"
    # Flags come before the previous msgid, if there is one.
    previous = entry.comments_of("#|")
    return previous[0].start if previous else entry.start, f"#, fuzzy{newline}"


def _sources(
    entry: Entry, dialect: Dialect, forms: Sequence[Sequence[int]]
) -> Iterator[tuple[str, str, Count | None]]:
    """Each msgstr's keyword, the text that it is a translation of, and that text's count."""
    singular, plural = entry.values["msgid"], entry.values.get("msgid_plural")
    if plural is None:
        yield "msgstr", singular, None
        return
    for index, numbers in enumerate(forms):
        yield f"msgstr[{index}]", *source_of(singular, plural or singular, numbers, dialect.format)


FORMAT = Format(
    parse,
    structure,
    declared_encoding=header.declared_encoding,
    encode=header.encode,
    is_bilingual=True,
)
