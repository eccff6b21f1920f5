"""Tell a file's format by its name. Read as plain text, any other format would lose its syntax."""

import re
from pathlib import PurePath

from specdec.documents.formats import FORMATS, NoFormat
from specdec.io.reading import PDF_ADVICE
from specdec.loaders.tasks import iso_code

_BY_EXTENSION = {each: name for name, (_, own) in FORMATS.items() for each in own.split()}
# As in train.en, a.pt-BR, a.es-419 and dev.eng_Latn.
_LANGUAGE_TAG = re.compile(r"\.([a-z]{2,3})(?:[-_](?:[a-z]{2}|[a-z]{4}|\d{3})){0,2}")
# These languages' codes are also the extensions of source code.
_ALSO_CODE = ".am .as .cr .cs .cu .el .gd .kv .mk .ml .ms .nb .pl .ps .sc .sh .sv .ts .tt"
# These are formats, even if one is a language's code or has one after it, as in menu.yaml.en.
_NEVER_TEXT = (
    ".adoc .asm .ass .bak .cls .ini .js .php .rst .scc .ssa .strings .tex .toml .yaml .yml"
)
# What LibreOffice and Office convert to one of the formats.
_CONVERTIBLE = {"docx": ".doc .odt .rtf", "pptx": ".ppt .odp", "xlsx": ".xls .ods"}


def format_of(path: str, source_lang: str | None = None) -> str:
    """Raises NoFormat for a file that none of the formats can read."""
    name = PurePath(path).name.lower().removesuffix(".gz")
    stem, extension = _split(name)
    if name.startswith("~$"):
        raise NoFormat(f"{path} is the lock that Office keeps on an open file")
    if extension in _BY_EXTENSION or not extension:
        return _BY_EXTENSION.get(extension, "text")
    if stem and is_language(extension):
        if extension in _ALSO_CODE.split() and not _is_named(extension[1:], stem, source_lang):
            raise NoFormat(
                f"{path}: there is no format for {extension} source code. "
                f"If {extension[1:]} is the language of a plain text, give --format text"
            )
        if (extension := _split(stem)[1]) not in _NEVER_TEXT.split():
            return _BY_EXTENSION.get(extension, "text")
    raise NoFormat(f"{path}: there is no format for {extension} files{_advice(extension)}")


def _advice(extension: str) -> str:
    if extension == ".pdf":
        return f". {PDF_ADVICE}"
    for format, others in _CONVERTIBLE.items():
        if extension in others.split():
            return f". Save it as .{format}, as `soffice --convert-to {format} FILE` does"
    return ", only for " + ", ".join(own.split()[0] for _, own in FORMATS.values())


def _split(name: str) -> tuple[str, str]:
    """The stem and the extension. "report v1.2" and "Mr. Smith" have none."""
    found = re.search(r"\.(?!(?<=\d\.)\d+[a-z]?(?:[-_]|\Z))[\w+~-]+\Z", name)
    return (name[: found.start()], found[0]) if found else (name, "")


def is_language(extension: str) -> bool:
    from babel import Locale

    if extension in _NEVER_TEXT.split() or not (found := _LANGUAGE_TAG.fullmatch(extension)):
        return False
    code = iso_code(found[1]).partition("_")[0]
    # Most triples of letters are the code of some language, so they need more to go by.
    is_likely = len(found[1]) == 2 or len(code) == 2 or found.end(1) < len(extension)
    return is_likely and code in Locale("en").languages


def _is_named(code: str, stem: str, source_lang: str | None) -> bool:
    """Whether the user names the language, or the file does in a pair, as train.cs-en.cs does."""
    words = re.split(r"[._ ]", stem)
    pairs = (word.split("-")[-2:] for word in words if "-" in word)
    return code == source_lang or any(
        code in pair and all(is_language(f".{each}") for each in pair) for pair in pairs
    )
