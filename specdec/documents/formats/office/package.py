"""An Office file is a ZIP archive of parts. Its text is the XML parts that matter, joined."""

import codecs
import io
import posixpath
import re
import zlib
from collections.abc import Iterator, Mapping
from copy import copy
from zipfile import ZIP_DEFLATED, ZIP_STORED, BadZipFile, ZipFile

from specdec.documents.formats import xmltree
from specdec.documents.formats.office import workbook
from specdec.errors import SpecDecError, failing_as, prefixing_errors

# When unpacked: the whole file, and the parts that hold text.
MOST_BYTES, _MOST_TEXT_BYTES = 500_000_000, 50_000_000
_TYPES = "[Content_Types].xml"
# By content type. The main part comes first, and a slide's layout after the slides.
_WANTED = [
    re.compile(rf"application/vnd\.(?:openxmlformats-|ms-)\S*\.(?:{names})\+xml")
    for names in (
        r"main|macroEnabledTemplate",
        r"footnotes|endnotes|slide|sharedStrings|worksheet",
        r"header|footer|comments|notesSlide|chart|chartshapes|drawing|diagramData|diagramDrawing",
        r"slideLayout|slideMaster|wordprocessingml\.styles|core-properties",
    )
]
_LABELS = {"wordprocessingml": "w:", "drawingml": "a:", "spreadsheetml": "x:"}
_LABELS |= {"presentationml": "p:", "chart": "c:", "math": "m:"}
_NAMESPACE = re.compile(
    r"http://(?:schemas.openxmlformats.org|purl.oclc.org/ooxml)"
    r"/(?:(\w+)(?:/2006)?/main|\w+(?:/2006)?/(chart|math))"
)
_BROKEN = (BadZipFile, zlib.error, EOFError, NotImplementedError, RuntimeError, ValueError)


def unpack(data: bytes) -> str:
    if data.startswith(b"\xd0\xcf\x11\xe0"):
        raise SpecDecError(
            "it has a password, or is in the format of Office 2003: "
            "save it as .docx, .pptx or .xlsx, with no password"
        )
    _check_size(len(data), MOST_BYTES, "it")
    with failing_as("it is not an Office file, or is damaged", *_BROKEN):
        archive = ZipFile(io.BytesIO(data))
        entries = archive.infolist()
        # zipfile stops at an entry's stated size, but only these methods inflate bit by bit.
        _check_size(sum(entry.file_size for entry in entries), MOST_BYTES, "it")
        if any(entry.compress_type not in (ZIP_STORED, ZIP_DEFLATED) for entry in entries):
            raise BadZipFile("it has a compression method that Office lacks")
        text = "".join(heading(name) + xml for name, xml in _parts(archive))
        # Packing reads the other parts only after the work is done.
        if name := archive.testzip():
            raise BadZipFile(f"{name} has a wrong checksum")
        return text


def pack(source: bytes, output: str) -> bytes:
    parts, archive, data = parts_of(output), ZipFile(io.BytesIO(source)), io.BytesIO()
    with ZipFile(data, "w") as packed:
        for name in dict.fromkeys(archive.namelist()):
            own = _read(archive, name)
            own = parts[name].encode(_encoding_of(own)) if name in parts else own
            packed.writestr(copy(archive.getinfo(name)), own)
    return data.getvalue()


def heading(name: str) -> str:
    """No XML has a form feed."""
    return f"\f{name}\f"


def parts_of(text: str) -> dict[str, str]:
    pieces = text.split("\f")
    return dict(zip(pieces[1::2], pieces[2::2], strict=True))


def tree_of(name: str, xml: str) -> xmltree.Element:
    """Names get the usual prefixes, such as `w:`, whichever the file chose."""
    with prefixing_errors(name):
        return xmltree.parse(xml, _label)


def links_of(name: str, parts: Mapping[str, str]) -> dict[str, str]:
    """The targets of a part's relationships, by their ids."""
    if (own := _relationships_of(name)) not in parts:
        return {}
    return {each.get("Id"): each.get("Target") for each in tree_of(own, parts[own]).children}


def _parts(archive: ZipFile) -> Iterator[tuple[str, str]]:
    types, size, needed = _content_types(archive), 0, set[str]()
    ranks = {
        name: rank
        for name, kind in types.items()
        for rank, pattern in enumerate(_WANTED)
        if pattern.fullmatch(kind)
    }
    if 0 not in ranks.values():
        raise BadZipFile("it has no main part")
    for name, kind in types.items():
        if workbook.may_need_texts(kind):
            needed |= workbook.texts_needed_by(data := _read(archive, name))
            if kind.endswith(".worksheet+xml") and b"inlineStr" not in data:
                del ranks[name]
    for name in sorted(ranks, key=lambda name: (ranks[name], len(name), name)):
        for own in filter(types.__contains__, (name, _relationships_of(name))):
            size += archive.getinfo(own).file_size
            _check_size(size, _MOST_TEXT_BYTES, "its text with its markup")
            yield own, _text_of(archive, own)
    if needed:
        yield workbook.listing(needed)


def _content_types(archive: ZipFile) -> dict[str, str]:
    if _TYPES not in archive.namelist():
        raise BadZipFile(f"it has no {_TYPES}")
    _check_size(archive.getinfo(_TYPES).file_size, _MOST_TEXT_BYTES, _TYPES)
    stated = {
        (each.get("PartName") or each.get("Extension")).lower(): each.get("ContentType")
        for each in tree_of(_TYPES, _text_of(archive, _TYPES)).children
    }
    return {
        name: stated.get(f"/{name.lower()}") or stated.get(name.lower().rpartition(".")[2], "")
        for name in archive.namelist()
        if name != _TYPES
    }


def _read(archive: ZipFile, name: str) -> bytes:
    """Without a size, zipfile inflates all that it finds, whatever the entry states."""
    with archive.open(name) as entry:
        return entry.read(archive.getinfo(name).file_size)


def _text_of(archive: ZipFile, name: str) -> str:
    data = _read(archive, name)
    if "\f" in name + (text := data.decode(_encoding_of(data))):
        raise BadZipFile(f"{name} is not valid XML")
    return text


def _encoding_of(data: bytes) -> str:
    """The text keeps its BOM."""
    marks = {codecs.BOM_UTF16_LE: "utf-16-le", codecs.BOM_UTF16_BE: "utf-16-be"}
    return marks.get(data[:2], "utf-8")


def _relationships_of(name: str) -> str:
    folder, file = posixpath.split(name)
    return posixpath.join(folder, "_rels", f"{file}.rels")


def _label(namespace: str) -> str:
    found = _NAMESPACE.fullmatch(namespace)
    return _LABELS.get(found[1] or found[2], "") if found else ""


def _check_size(size: int, most: int, what: str) -> None:
    if size > most:
        raise SpecDecError(f"{what} unpacks to over {most // 10**6} MB: split the file")
