"""The file formats. Each is a module with `parse`, which turns a file's text into pieces."""

from importlib import import_module
from pathlib import PurePath

from specdec.documents.segments import Piece
from specdec.errors import SpecDecError
from specdec.io.reading import check_document

# For each format: its module and function, and its files' extensions.
FORMATS = {
    "text": ("text.parse", ".txt"),
    "markdown": ("markdown.parse", ".md .markdown .mdown .qmd .rmd"),
    "html": ("html.parse", ".html .htm .xhtml"),
    "srt": ("subtitles.parse_srt", ".srt"),
    "vtt": ("subtitles.parse_vtt", ".vtt"),
    "po": ("po.parse", ".po .pot"),
    "csv": ("table.parse", ".csv .tsv .tab"),
}
# Those that hold one running text, which can be summarized.
PROSE = ("text", "markdown", "html", "srt", "vtt")
# Translating these as plain text would wreck their syntax.
_UNSUPPORTED = ".json .jsonl .xml .xlf .xliff .tmx .yaml .yml .toml .rst .tex .rtf .ass .mdx .ipynb"


def format_of(path: str) -> str:
    extension = PurePath(path.lower().removesuffix(".gz")).suffix
    if extension in _UNSUPPORTED.split():
        raise SpecDecError(
            f"there is no format for {extension} files; --format text takes any text"
        )
    return next((name for name in FORMATS if extension in FORMATS[name][1].split()), "text")


def parse(text: str, format: str, column: str | None = None) -> list[Piece]:
    """The pieces' sources join to the text, except that PO's are those of the filled entries."""
    if not isinstance(format, str) or format not in FORMATS:
        raise SpecDecError(f"--format must be one of {', '.join(FORMATS)}, not {format!r}")
    if column is not None and format != "csv":
        raise SpecDecError(f"--column is for CSV and TSV files, and this is read as {format}")
    check_document("the document", text)
    module, function = FORMATS[format][0].split(".")
    read = getattr(import_module(f"{__name__}.{module}"), function)
    body = text.removeprefix("\ufeff")
    return [text[: len(text) - len(body)], *(read(body, column) if format == "csv" else read(body))]
