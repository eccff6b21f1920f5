"""`/translate_file`, and the files that the server holds."""

import random
import re
import tempfile
from email.message import Message

import catalog_tools
import office_tools
import pytest
import requests
from serving import metric, serving, stalled, wait_for

from specdec.documents.formats import FORMATS

MAKERS = catalog_tools.MAKERS | office_tools.MAKERS
HOUSE, HAUS = "The house is wonderful.", "Das Haus ist wunderbar."
CUE = "1\r\n00:00:01,000 --> 00:00:02,000\r\n{}\r\n"


def upload(url, name, data, **fields):
    form = {"source": "en", "target": "de"} | fields
    return requests.post(f"{url}/translate_file", form, files={"file": (name, data)})


def download(answer):
    assert answer.ok, answer.text
    return requests.get(answer.json()["translatedFileUrl"])


@pytest.mark.parametrize(
    ("name", "template", "encoding", "fields"),
    [
        ("a.txt", "{}\n", "utf-8", {"source": "auto"}),
        ("a.MD", "# {}\n", "utf-8-sig", {}),
        ("a.srt", CUE, "utf-16", {"source": "auto"}),
        ("a.csv", "é,a,b\n1,{0},{0}\n", "cp1252", {"column": ["a", "b"], "encoding": "cp1252"}),
        ("a.tmpl", "<p>{}</p>", "utf-8", {"format": "html"}),
    ],
)
def test_a_file_comes_back_in_its_format_and_encoding(url, name, template, encoding, fields):
    answer = upload(url, name, template.format(HOUSE).encode(encoding), **fields)
    assert download(answer).content == template.format(HAUS).encode(encoding)


@pytest.mark.parametrize("format", MAKERS)
def test_office_files_and_catalogs_come_back_as_translate_gives_them(url, t5, format):
    data, extension = MAKERS[format](random.Random(1)), FORMATS[format][1].split()[0]
    expected = t5.translate(data, format=format, target_lang="de").data
    # The random JSON has numbers and flags too, so it does not pass for a catalog by itself.
    named = {"format": format} if format == "json" else {}
    answer = upload(url, f"en{extension}", data, source="auto", **named)
    assert download(answer).content == expected != data


def test_a_files_name_stays_out_of_the_address_and_is_only_text_in_a_header(url):
    name = "C:\\up/../Größe <b>;'\u202e.html"
    answer = upload(url, name, b"<p>Good morning</p>", glossary='{"morning": "Tag"}')
    address, got = answer.json()["translatedFileUrl"], download(answer)
    assert re.fullmatch(rf"{url}/download_file/[0-9a-f]{{32}}\.html", address)
    assert b"Tag" in got.content
    assert got.headers["Content-Type"] == "application/octet-stream"
    header = Message()
    header["Content-Disposition"] = got.headers["Content-Disposition"]
    kind, plain, (_, (*_, full)) = header.get_params(header="Content-Disposition")
    assert (kind[0], plain[1]) == ("attachment", "Gr__e _b_____de.html")
    assert full.encode("latin-1").decode() == "Größe <b>;'__de.html"
    assert requests.get(f"{url}/download_file/{'0' * 32}.html").status_code == 404


@pytest.mark.parametrize(
    ("name", "size", "fields", "status", "message"),
    [
        ("a.pdf", 9, {}, 400, "PDF|pdf"),
        ("a.txt", 9, {"target": "ja"}, 400, "not served"),
        ("a.txt", 9, {"target": ""}, 400, "target: field required"),
        ("a.txt", 9, {"encoding": "rot13"}, 400, "encoding"),
        ("a.txt", 2**20 + 1, {}, 413, "over 1,048,576 characters"),
        ("a.txt", 2**21, {}, 413, "over 2,097,152 bytes"),
    ],
)
def test_a_bad_upload_is_refused_and_holds_nothing(url, name, size, fields, status, message):
    before, answer = metric(url, "file_bytes"), upload(url, name, b"a" * size, **fields)
    assert answer.status_code == status
    assert re.search(message, answer.json()["error"])
    assert metric(url, "file_bytes") == before


def test_a_request_with_no_file_is_refused(url):
    form = {"source": "en", "target": "de", "file": "a"}
    assert requests.post(f"{url}/translate_file", json=form).status_code == 400
    parts = {name: (None, value) for name, value in form.items()}
    assert requests.post(f"{url}/translate_file", files=parts).status_code == 400


def test_no_upload_reaches_the_disk_and_a_result_is_deleted(t5, monkeypatch):
    monkeypatch.setattr("specdec.server.storage.LIFETIME_SECONDS", 1)
    monkeypatch.delattr(tempfile, "TemporaryFile")
    with serving(t5, api_key="key", max_body=2**21) as url:
        assert upload(url, "a.txt", HOUSE).status_code == 403
        answer = upload(url, "a.txt", HOUSE + " " * 1_100_000, api_key="key")
        assert download(answer).text.strip() == HAUS
        wait_for(lambda: download(answer).status_code == 404)
        metrics = requests.get(f"{url}/metrics", headers={"Authorization": "Bearer key"})
        assert "specdec_file_bytes 0.0" in metrics.text


def test_files_have_limited_room_and_a_client_that_leaves_frees_its_part(t5, monkeypatch):
    head = b"POST /translate_file HTTP/1.1\r\nHost: a\r\nContent-Length: 999\r\n"
    head += b"Content-Type: multipart/form-data; boundary=b\r\n\r\n--b\r\n"
    head += b'Content-Disposition: form-data; name="file"; filename="a.txt"\r\n\r\n'
    with serving(t5, max_upload=1000) as url:
        with stalled(url, head + b"a" * 500):
            wait_for(lambda: metric(url, "file_bytes") > 500)
        wait_for(lambda: not metric(url, "file_bytes"))
        with monkeypatch.context() as patch, stalled(url, head[:-2]) as connection:
            wait_for(lambda: metric(url, "file_bytes"))
            patch.setattr("specdec.server.http.STALLED_BODY_SECONDS", 0.1)
            connection.sendall(head[-2:])
            assert b" 408 " in connection.recv(99)
        assert not metric(url, "file_bytes")
        statuses = [upload(url, "a.txt", " " * 600).status_code for _ in range(12)]
    assert (statuses[0], statuses[-1]) == (200, 429)
