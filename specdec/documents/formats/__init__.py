"""The file formats. A format locates a file's text, and spells a translation for its place."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib import import_module
from pathlib import PurePath

from specdec.documents.segments import Piece
from specdec.errors import SpecDecError
from specdec.io.reading import check_document

# For each format: where its `Format` is, and its files' extensions.
FORMATS = {
    "text": ("text.FORMAT", ".txt"),
    "markdown": ("markdown.FORMAT", ".md .markdown .mdown .qmd .rmd"),
    "html": ("html.FORMAT", ".html .htm .xhtml"),
    "srt": ("subtitles.SRT", ".srt"),
    "vtt": ("subtitles.VTT", ".vtt"),
    "po": ("po.FORMAT", ".po .pot"),
    "csv": ("table.FORMAT", ".csv .tsv .tab"),
}
# Those that hold one running text, which can be summarized.
PROSE = ("text", "markdown", "html", "srt", "vtt")
# Translating these as plain text would wreck their syntax.
_UNSUPPORTED = ".json .jsonl .xml .xlf .xliff .tmx .yaml .yml .toml .rst .tex .rtf .ass .mdx .ipynb"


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


@dataclass(frozen=True)
class Format:
    # The pieces' sources join to the text, apart from what any translation changes in the file.
    parse: Callable[[str, Context], list[Piece]]
    # All that the format's readers make of a text, apart from its words. No translation changes it.
    structure: Callable[[str], object] | None = None
    # From the source and the proved output: the output, with what depends on all of it mended.
    finish: Callable[[str, str], str] = lambda source, output: output
    # The encoding that a file's bytes name, if they name one.
    declared_encoding: Callable[[bytes], str | None] = lambda data: None
    # From the source, the output and the source's encoding: bytes that the file's own program
    # reads right. It may raise UnicodeEncodeError.
    encode: Callable[[str, str, str], bytes] = lambda _, output, encoding: output.encode(encoding)


@dataclass(frozen=True)
class Document:
    format: Format
    # The text and the pieces are without it.
    bom: str
    text: str
    pieces: Sequence[Piece]


def format_of(path: str) -> str:
    extension = PurePath(path.lower().removesuffix(".gz")).suffix
    if extension in _UNSUPPORTED.split():
        raise SpecDecError(
            f"there is no format for {extension} files; --format text takes any text"
        )
    return next((name for name in FORMATS if extension in FORMATS[name][1].split()), "text")


def format_named(name: str) -> Format:
    if not isinstance(name, str) or name not in FORMATS:
        raise SpecDecError(f"--format must be one of {', '.join(FORMATS)}, not {name!r}")
    module, attribute = FORMATS[name][0].split(".")
    return getattr(import_module(f"{__name__}.{module}"), attribute)


def parse(text: str, format: str, context: Context | None = None) -> Document:
    own, context = format_named(format), context or Context()
    if context.columns and format != "csv":
        raise SpecDecError(f"--column is for CSV and TSV files, and this is read as {format}")
    check_document("the document", text)
    body = text.removeprefix("\ufeff")
    return Document(own, text[: len(text) - len(body)], body, own.parse(body, context))
