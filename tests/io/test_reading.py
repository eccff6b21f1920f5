import codecs
import gzip
import os
import zlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from specdec.errors import SpecDecError
from specdec.io import reading
from specdec.io.reading import MAX_LINE_BYTES, LineReader

LINES = ["Grüße", "", "  ", "a\tb\u2028c\x85d\x0ce", "末"]
TEXT = "\n".join(LINES) + "\n"


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("reading") / "input"

    def lines(content, encoding=None):
        path.write_bytes(content)
        with LineReader(str(path), encoding) as reader:
            first, second = list(reader), list(reader)
        assert first == second
        assert [number for number, _ in first] == list(range(1, len(first) + 1))
        return [line for _, line in first]

    return lines


FORMS = {
    "clean": TEXT.encode(),
    "no final newline": TEXT[:-1].encode(),
    "crlf": TEXT.replace("\n", "\r\n").encode(),
    "cr": TEXT.replace("\n", "\r").encode(),
    "bom": TEXT.encode("utf-8-sig"),
    "joined files": b"".join(f"{line}\n".encode("utf-8-sig") for line in LINES),
    "utf-16": TEXT.encode("utf-16"),
    "utf-16-be": codecs.BOM_UTF16_BE + TEXT.encode("utf-16-be"),
    "utf-32": TEXT.encode("utf-32"),
    "gzip": gzip.compress(TEXT.encode(), mtime=0),
    "gzip members": b"".join(gzip.compress(f"{line}\n".encode(), mtime=0) for line in LINES),
    "gzip of utf-16 with cr": gzip.compress(TEXT.replace("\n", "\r").encode("utf-16"), mtime=0),
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_the_clean_lines(form, read):
    assert read(FORMS[form]) == LINES


@pytest.mark.parametrize(
    ("content", "lines"),
    [
        (b"", []),
        (codecs.BOM_UTF8, []),
        (b"\n", [""]),
        (b"a\n\n", ["a", ""]),
        (b"a\rb\nc\n", ["a\rb", "c"]),
    ],
)
def test_edges(content, lines, read):
    assert read(content) == lines


@given(
    lines=st.lists(st.text("aé末😀 \t\u2028", max_size=6), max_size=6),
    end=st.sampled_from(["\n", "\r\n"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"]),
    zipped=st.booleans(),
    chunk=st.integers(1, 9),
)
def test_where_a_pipes_chunks_end_makes_no_difference(lines, end, encoding, zipped, chunk):
    content = "".join(line + end for line in lines).encode(encoding)
    source, sink = os.pipe()
    os.write(sink, gzip.compress(content) if zipped else content)
    with pytest.MonkeyPatch.context() as patch, LineReader(f"/dev/fd/{source}") as reader:
        os.close(sink)
        os.close(source)
        patch.setattr(reading, "_CHUNK_BYTES", chunk)
        assert [line for _, line in reader] == lines


def test_a_gzipped_pipe_gives_a_line_as_soon_as_it_is_flushed():
    source, sink = os.pipe()
    packer = zlib.compressobj(wbits=31)
    os.write(sink, packer.compress(b"one\ntw") + packer.flush(zlib.Z_SYNC_FLUSH))
    with LineReader(f"/dev/fd/{source}") as reader:
        assert next(iter(reader)) == (1, "one")
    os.close(source)
    os.close(sink)


def test_a_pipe_that_will_not_wait_is_an_error_and_not_an_early_end():
    source, sink = os.pipe()
    os.write(sink, b"one\ntw")
    with LineReader(f"/dev/fd/{source}") as reader:
        os.set_blocking(reader._file.fileno(), False)
        with pytest.raises(SpecDecError, match="cannot read"):
            list(reader)
    os.close(source)
    os.close(sink)


def test_a_named_encoding(read):
    assert read("Grüße\n".encode("cp1252"), "cp1252") == ["Grüße"]
    assert read(TEXT.encode("utf-16-le"), "utf-16-le") == LINES
    assert read(TEXT.encode("utf-8-sig"), "utf8") == LINES


@pytest.mark.parametrize(
    ("content", "encoding", "message"),
    [
        (b"a\nb\nGr\xfc\xdfe\n", None, "line 3 .* --encoding"),
        (b"a\rb\rGr\xfc\xdfe\r", None, "line 3 .* --encoding"),
        (b"a\n" * 600_000 + b"\xff\n", None, "line 600001 "),
        (b"a\n\xc3", None, "line 2 .* --encoding"),
        ("a\nb".encode("utf-16")[:-1], None, "line 2 .* utf-16"),
        ("a\nb\n".encode("utf-16-le"), None, "line 1 .* --encoding"),
        (TEXT.encode("utf-8-sig"), "latin-1", "utf-8 BOM"),
        (b"a", "klingon", "not a text encoding"),
        (b"a", "base64", "not a text encoding"),
        (FORMS["gzip"][:-9], None, "cannot read"),
        (b"a\n" + b"b" * (MAX_LINE_BYTES + 1) + b"\n", None, "line 2 .* over 1 MB"),
        ("é".encode() * MAX_LINE_BYTES, None, "line 1 .* over 1 MB"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_bad_input_names_its_cause(content, encoding, message, read):
    with pytest.raises(SpecDecError, match=message):
        read(content, encoding)


def test_a_line_of_exactly_the_limit_is_read(read):
    assert read(b"a" * MAX_LINE_BYTES + b"\r\nb\n")[1] == "b"
