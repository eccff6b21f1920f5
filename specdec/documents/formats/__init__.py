"""The file formats. A format locates a file's text, and spells a translation for its place."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib import import_module
from typing import NamedTuple

from specdec.documents.segments import Piece, Segment
from specdec.errors import SpecDecError, option
from specdec.io.reading import check_document

# For each format: where its `Format` is, or what makes it for a `Context`, and its extensions.
FORMATS = {
    "text": ("text.FORMAT", ".txt .text"),
    "markdown": ("markdown.FORMAT", ".md .markdown .mdown .qmd .rmd"),
    "html": ("html.FORMAT", ".html .htm .xhtml"),
    "srt": ("subtitles.SRT", ".srt"),
    "vtt": ("subtitles.VTT", ".vtt"),
    "po": ("po.FORMAT", ".po .pot"),
    "csv": ("table.format_for", ".csv .tsv .tab"),
    "docx": ("office.format_for", ".docx .docm .dotx .dotm"),
    "pptx": ("office.format_for", ".pptx .pptm .potx .ppsx"),
    "xlsx": ("office.format_for", ".xlsx .xlsm .xltx"),
    "json": ("catalogs.json.JSON", ".json"),
    "arb": ("catalogs.json.ARB", ".arb"),
    "xliff": ("catalogs.xliff.FORMAT", ".xlf .xliff"),
    "android": ("catalogs.android.FORMAT", ".xml"),
    "properties": ("catalogs.properties.FORMAT", ".properties"),
}
# The formats that hold one running text, which can be summarized.
PROSE = ("text", "markdown", "html", "srt", "vtt", "docx")


class NoFormat(SpecDecError):
    """The file is not damaged, but it is of a kind that none of the formats reads."""


@dataclass(frozen=True)
class Context:
    """What a format is told beside the text."""

    # A BCP 47 tag, such as "de" or "pt-BR". None if the model does not say what it writes.
    target_lang: str | None = None
    # The columns of a table to translate.
    columns: Sequence[str] = ()
    # The file's encoding, or None for text that comes from no file.
    encoding: str | None = None
    # A summary needs only the running text, and nothing is written back.
    summarizes: bool = False
    # The text is an earlier output. The pieces then spell it exactly, and if it holds both
    # languages, the segments are its translations.
    is_output: bool = False


class Container(NamedTuple):
    """For a file that is no text, but holds some."""

    unpack: Callable[[bytes], str]
    # Takes the source file and the output's text.
    pack: Callable[[bytes, str], bytes]
    most_bytes: int


@dataclass(frozen=True)
class Format:
    # The pieces' sources join to the text, apart from what any translation changes in the file.
    parse: Callable[[str, Context], list[Piece]]
    # All that the format's readers make of a text, apart from its words. No translation changes it.
    structure: Callable[[str], object] | None = None
    # Takes the source and the proved output, and mends what depends on the whole document.
    finish: Callable[[str, str], str] = lambda source, output: output
    # The encoding that a file's bytes name, if they name one.
    declared_encoding: Callable[[bytes], str | None] = lambda data: None
    # From the source, the output and the source's encoding: bytes that the file's own program
    # reads right. It may raise UnicodeEncodeError.
    encode: Callable[[str, str, str], bytes] = lambda _, output, encoding: output.encode(encoding)
    container: Container | None = None
    # From a file's name and text: why it is not in this format, though its extension is. Or None.
    mismatch: Callable[[str, str], str | None] = lambda name, text: None
    # Spells a segment of an earlier output for the place of a source's segment, or gives None.
    carried: Callable[[Segment, Segment], str | None] = lambda segment, earlier: earlier.source
    # A file holds its sources beside their translations, so it can be filled in place.
    is_bilingual: bool = False
    # Mends the separators of a text whose lines were merged from two versions.
    rejoined: Callable[[str], str] = str


@dataclass(frozen=True)
class Document:
    format: Format
    # The byte order mark, which the text and the pieces leave out.
    bom: str
    text: str
    pieces: Sequence[Piece]


def format_named(name: str, context: Context | None = None) -> Format:
    if not isinstance(name, str) or name not in FORMATS:
        raise SpecDecError(f"{option('format')} must be one of {', '.join(FORMATS)}, not {name!r}")
    module, attribute = FORMATS[name][0].rsplit(".", 1)
    found = getattr(import_module(f"{__name__}.{module}"), attribute)
    return found if isinstance(found, Format) else found(context or Context())


def parse(text: str, format: str, context: Context | None = None) -> Document:
    own, context = format_named(format, context), context or Context()
    if context.columns and format != "csv":
        raise SpecDecError(
            f"{option('column')} is for CSV and TSV files, and this is read as {format}"
        )
    if not own.container:
        check_document("the document", text)
    body = text.removeprefix("\ufeff")
    return Document(own, text[: len(text) - len(body)], body, own.parse(body, context))
