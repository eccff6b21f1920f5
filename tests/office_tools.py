"""Office files for tests, and what readers that are not ours find in them."""

import io
import re
import subprocess
import zipfile
from html import escape

import docx
import openpyxl
import pptx
import xlsxwriter
from document_tools import sentences, some
from emulated import need
from lxml import etree

SCHEMAS = "http://schemas.openxmlformats.org"
NAMESPACES = {
    "w": f"{SCHEMAS}/wordprocessingml/2006/main",
    "r": f"{SCHEMAS}/officeDocument/2006/relationships",
    "m": f"{SCHEMAS}/officeDocument/2006/math",
    "mc": f"{SCHEMAS}/markup-compatibility/2006",
    "wp": f"{SCHEMAS}/drawingml/2006/wordprocessingDrawing",
}
MATH = "<m:oMath><m:r><m:t>x=y</m:t></m:r></m:oMath>"
NOTE = '<w:r><w:footnoteReference w:id="1"/></w:r>'


def run(text, properties="", name="t"):
    own = properties and f"<w:rPr>{properties}</w:rPr>"
    return (
        f'<w:r w:rsidR="00A1">{own}<w:{name} xml:space="preserve">{escape(text)}</w:{name}></w:r>'
    )


def mark(kind):
    return f'<w:r><w:fldChar w:fldCharType="{kind}"/></w:r>'


def field(instruction, result, end=True):
    code = mark("begin") + run(instruction, name="instrText") + mark("separate")
    return code + result + mark("end") * end


def link(runs, id="r1"):
    return f'<w:hyperlink r:id="{id}">{runs}</w:hyperlink>'


def text_box(text):
    box = f"<w:txbxContent>{paragraph(run(text))}</w:txbxContent>"
    choice = f'<mc:Choice Requires="wp"><w:drawing>{box}</w:drawing></mc:Choice>'
    fallback = f"<mc:Fallback><w:pict>{box}</w:pict></mc:Fallback>"
    return f"<w:r><mc:AlternateContent>{choice}{fallback}</mc:AlternateContent></w:r>"


def paragraph(*contents):
    return f"<w:p>{''.join(contents)}</w:p>"


def zipped(parts):
    with zipfile.ZipFile(data := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in parts.items():
            archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED)
    return data.getvalue()


def unzipped(data):
    archive = zipfile.ZipFile(io.BytesIO(data))
    return {name: archive.read(name) for name in archive.namelist()}


def word(*blocks, links=("https://a.example/1", "https://a.example/2")):
    """The least that makes a Word file."""

    def relationships(kind, targets, more=""):
        own = "".join(
            f'<Relationship Id="r{n}" Type="{NAMESPACES["r"]}/{kind}" Target="{target}"{more}/>'
            for n, target in enumerate(targets, 1)
        )
        return f'<Relationships xmlns="{SCHEMAS}/package/2006/relationships">{own}</Relationships>'

    declared = " ".join(f'xmlns:{prefix}="{name}"' for prefix, name in NAMESPACES.items())
    kind = "application/vnd.openxmlformats-"
    types = (
        f'<Default Extension="rels" ContentType="{kind}package.relationships+xml"/><Override '
        f'PartName="/word/document.xml" ContentType="{kind}officedocument.wordprocessingml.'
        'document.main+xml"/>'
    )
    body = f"<w:document {declared}><w:body>{''.join(blocks)}</w:body></w:document>"
    types = f'<Types xmlns="{SCHEMAS}/package/2006/content-types">{types}</Types>'
    parts = {"[Content_Types].xml": types, "word/document.xml": body}
    parts["_rels/.rels"] = relationships("officeDocument", ["word/document.xml"])
    own = relationships("hyperlink", links, ' TargetMode="External"')
    return zipped(parts | {"word/_rels/document.xml.rels": own})


def converted(path, extension):
    """The file as LibreOffice saves it, in a folder beside it."""
    need("soffice")
    folder = path.parent / "converted"
    profile = f"-env:UserInstallation={(path.parent / 'profile').as_uri()}"
    command = ["soffice", profile, "--convert-to", extension, "--outdir", folder, path]
    subprocess.run(command, check=True, capture_output=True)
    return folder / path.with_suffix(f".{extension}").name


def _runs(rng):
    """Text as runs, each with whether it is bold."""
    pieces = re.split("[⟦⟧]", sentences(rng, [("⟦", "⟧")]))
    return [(text, index % 2 == 1) for index, text in enumerate(pieces) if text]


def _word(rng):
    def split(text):
        """As a spell checker and revisions split runs."""
        at = rng.randint(0, len(text))
        language = '<w:lang w:val="en-GB"/>'
        return run(text[:at]) + '<w:proofErr w:type="spellStart"/>' + run(text[at:], language)

    around = {
        "B": lambda text: run(text, "<w:b/>"),
        "L": lambda text: link(split(text), rng.choice(["r1", "r2"])),
        "I": lambda text: f'<w:ins w:id="7" w:author="A">{split(text)}</w:ins>',
        "F": lambda text: field(' HYPERLINK "https://a.example/3" ', split(text)),
        "S": lambda text: f"<w:sdt><w:sdtPr/><w:sdtContent>{split(text)}</w:sdtContent></w:sdt>",
        "M": lambda text: (
            f'<w:bookmarkStart w:id="{(id := rng.random())}" w:name="a"/>'
            + f'{split(text)}<w:bookmarkEnd w:id="{id}"/>'
        ),
    }
    objects = {
        "m": MATH,
        "n": NOTE,
        "p": field(" PAGE ", run("3")),
        "t": "<w:r><w:tab/></w:r>",
        "x": text_box("The green river."),
        "d": f'<w:del w:id="8" w:author="A">{run("seven boats", name="delText")}</w:del>',
    }

    def line():
        words = [f"⟦{name}the green boats⟧" for name in around] + [f"⟦{name}⟧" for name in objects]
        pieces = re.split("[⟦⟧]", sentences(rng, words=words))
        pieces[::2] = map(split, pieces[::2])
        pieces[1::2] = [objects.get(own) or around[own[0]](own[1:]) for own in pieces[1::2]]
        return paragraph(*pieces)

    cell = lambda: f"<w:tbl><w:tr><w:tc>{line()}</w:tc></w:tr></w:tbl>"  # noqa: E731
    return word(*some(rng, line, cell, paragraph), line())


def _slides(rng):
    deck = pptx.Presentation()
    slide = deck.slides.add_slide(deck.slide_layouts[1])
    for layout in list(deck.slide_layouts):
        if layout != slide.slide_layout:
            deck.slide_layouts.remove(layout)
    slide.shapes.title.text = f"{sentences(rng)}\v{sentences(rng)}"
    for _ in range(2):
        own = slide.placeholders[1].text_frame.add_paragraph()
        for text, is_marked in _runs(rng):
            (added := own.add_run()).text = text
            added.hyperlink.address = "https://a.example/1" if is_marked else None
    deck.save(data := io.BytesIO())
    return data.getvalue()


def _sheet(rng):
    with xlsxwriter.Workbook(data := io.BytesIO(), {"constant_memory": rng.random() < 0.3}) as book:
        sheet, bold = book.add_worksheet(), book.add_format({"bold": True})
        for row in range(3):
            sheet.write_row(row, 0, [sentences(rng, gaps=["\n"]), 49.5, "=B1*2"])
            runs = [own for text, is_bold in _runs(rng) for own in [bold] * is_bold + [text]]
            sheet.write_rich_string(row, 3, bold, "The house", " is old. ", *runs)
    return data.getvalue()


def read_word(data):
    """Each paragraph's text, with what is no text in brackets, and its bold words in stars."""
    document, found = docx.Document(io.BytesIO(data)), {}
    w = f"{{{NAMESPACES['w']}}}"

    def spelled(element):
        name = etree.QName(element).localname
        inner = "".join(spelled(child) for child in element if child.tag != f"{w}p")
        if element.tag in (f"{w}t", f"{w}delText"):
            return element.text or ""
        if name == "r":
            return f"*{inner}*" if element.find(f"{w}rPr/{w}b") is not None else inner
        if name in ("rPr", "pPr", "proofErr", "p"):
            return inner * (name == "p")
        if name == "hyperlink":
            name = document.part.rels[element.get(f"{{{NAMESPACES['r']}}}id")].target_ref[-1]
        name += element.text.strip() if name in ("t", "instrText") else ""
        name += element.get(f"{w}fldCharType", "")
        return f"⟦{name}⟧{inner}⟦/⟧" if inner else f"⟦{name}⟧"

    for element in document.element.iter(f"{w}p"):
        is_boxed = element.getparent().tag == f"{w}txbxContent"
        found[f"{'box' if is_boxed else 'paragraph'} {len(found)}"] = spelled(element)
    return found


def _read_slides(data):
    def spelled(run):
        return f"⟦{run.hyperlink.address[-1]}⟧{run.text}" if run.hyperlink.address else run.text

    return {
        f"{shape.name} {index}": "".join(map(spelled, own.runs)) + "⟦br⟧" * own.text.count("\v")
        for shape in pptx.Presentation(io.BytesIO(data)).slides[0].shapes
        for index, own in enumerate(shape.text_frame.paragraphs)
    }


def read_sheet(data):
    def spelled(cell):
        if not isinstance(cell.value, list):
            return cell.value if cell.data_type == "s" else (cell.value,)
        return "".join(
            "⟦b⟧" * bool(getattr(r, "font", None) and r.font.b) + str(r) for r in cell.value
        )

    sheet = openpyxl.load_workbook(io.BytesIO(data), rich_text=True).active
    return {cell.coordinate: spelled(cell) for row in sheet for cell in row}


MAKERS = {"docx": _word, "pptx": _slides, "xlsx": _sheet}
READERS = {"docx": read_word, "pptx": _read_slides, "xlsx": read_sheet}
