"""What a large or abandoned request costs the server, and its other clients."""

import gc
import threading
import weakref
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
import requests
from document_tools import T5
from serving import UPLOAD, metric, serving, stalled, unanswered, wait_for

from specdec.documents.summary import Summarizer
from specdec.documents.translation import Translator
from specdec.loaders.tokenizer import Tokenizer
from specdec.server.service import Call

EN_DE = {"source": "en", "target": "de"}
HOUSE, HAUS = "The house is wonderful.", "Das Haus ist wunderbar."
LINES = "house\n" * 149_000
PARAGRAPH = "the boat went down the river " * 35_000


@pytest.fixture
def url(t5):
    with serving(t5, target_lang="de") as url:
        yield url


class Pause:
    """Holds a method's calls for long texts until the gate opens, and notes how they end."""

    def __init__(self, monkeypatch, owner, name):
        self.gate, self.begun, self.finished = threading.Event(), 0, 0
        method = getattr(owner, name)

        def paused(*arguments):
            given = getattr(arguments[1], "text", arguments[1])
            if len(given) < 1000:
                return method(*arguments)
            self.begun += 1
            assert self.gate.wait(60)
            result = method(*arguments)
            self.finished += 1
            return result

        monkeypatch.setattr(owner, name, paused)


@pytest.fixture
def aborted(monkeypatch):
    """The calls that the server has ended."""
    calls, abort = [], Call.abort
    monkeypatch.setattr(Call, "abort", lambda call: (abort(call), calls.append(call)))
    return calls


@pytest.fixture
def tokenized(monkeypatch):
    """The texts that reach the tokenizer."""
    texts, encode, encode_outputs = [], Tokenizer.encode, Tokenizer.encode_outputs
    monkeypatch.setattr(
        Tokenizer, "encode", lambda self, text, *r: texts.append(text) or encode(self, text, *r)
    )
    monkeypatch.setattr(
        Tokenizer,
        "encode_outputs",
        lambda self, own: texts.extend(own) or encode_outputs(self, own),
    )
    return texts


def house(url):
    return requests.post(f"{url}/translate", json=EN_DE | {"q": HOUSE}).json()["translatedText"]


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        ("/translate", {"q": LINES}),
        ("/translate", {"q": "house\n\n" * 100_000, "format": "markdown"}),
        ("/translate", {"q": "<p>house" * 100_000, "format": "html"}),
        ("/page/work", {"q": LINES}),
    ],
)
def test_parsing_stops_when_the_client_has_left(url, monkeypatch, aborted, path, fields):
    parsing = Pause(monkeypatch, Translator, "parse")
    with unanswered(url, path, EN_DE | fields):
        wait_for(lambda: parsing.begun)
    wait_for(lambda: aborted)
    parsing.gate.set()
    wait_for(lambda: not metric(url, "queue_length"))
    assert not parsing.finished


def test_a_summary_stops_when_the_client_has_left(url, monkeypatch, aborted, tokenized):
    summarizing = Pause(monkeypatch, Summarizer, "summarize")
    with unanswered(url, "/page/work", {"q": LINES[:60_000], "summarize": True}):
        wait_for(lambda: summarizing.begun)
    wait_for(lambda: aborted)
    tokenized.clear()
    summarizing.gate.set()
    wait_for(lambda: not metric(url, "queue_length"))
    assert not tokenized


def test_an_abandoned_document_is_freed_without_a_garbage_collection(url, monkeypatch):
    documents, parse = [], Translator.parse

    def watched(*arguments):
        documents.append(weakref.ref(document := parse(*arguments)))
        return document

    monkeypatch.setattr(Translator, "parse", watched)
    text = "\n".join(f"Boat {number}" for number in range(10_000))
    gc.disable()
    try:
        with unanswered(url, "/translate", EN_DE | {"q": text}):
            wait_for(lambda: metric(url, "output_tokens_total"))
            assert documents[0]()
        wait_for(lambda: documents[0]() is None)
    finally:
        gc.enable()


def test_long_texts_take_turns_and_nobody_else_waits(url, monkeypatch, aborted):
    parsing = Pause(monkeypatch, Translator, "parse")
    with ExitStack() as clients:
        for text in [LINES, PARAGRAPH] * 10:
            clients.enter_context(unanswered(url, "/translate", EN_DE | {"q": text}))
        wait_for(lambda: metric(url, "queue_length") == 20)
        assert requests.get(f"{url}/health").ok
        assert house(url) == HAUS
        assert parsing.begun == 1
    # Those that waited give up their places at once, and are never parsed.
    wait_for(lambda: len(aborted) == 21 and metric(url, "queue_length") == 1)
    parsing.gate.set()
    wait_for(lambda: not metric(url, "queue_length"))
    assert (parsing.begun, parsing.finished) == (1, 0)


def test_a_long_text_that_waited_gets_its_turn(url):
    body = EN_DE | {"q": HOUSE + " " * 300_000}
    with ThreadPoolExecutor() as pool:
        answers = pool.map(lambda _: requests.post(f"{url}/translate", json=body).json(), range(3))
    assert [answer["translatedText"] for answer in answers] == [HAUS + " " * 300_000] * 3


def test_a_header_that_never_ends_is_refused(url):
    with stalled(url, b"GET / HTTP/1.1\r\nX: " + b"a" * 2**16) as connection:
        connection.settimeout(30)
        assert b" 400 " in connection.recv(99)


def test_each_text_is_tokenized_once(url, tokenized):
    prompts, prediction = [f"Boat {number}" for number in range(128)], PARAGRAPH[:100_000]
    body = {"model": T5, "max_tokens": 1, "prediction": {"type": "content", "content": prediction}}
    assert requests.post(f"{url}/v1/completions", json=body | {"prompt": prompts}).ok
    assert requests.post(f"{url}/v1/completions", json=body | {"prompt": HOUSE, "stream": True}).ok
    counts = Counter(text.rpartition(": ")[2] for text in tokenized)
    assert {counts[text] for text in [*prompts, HOUSE]} == {1}
    assert sum(text.startswith(prediction[:1000]) for text in tokenized) == 2


@pytest.mark.parametrize("path", ["/translate", "/v1/completions"])
def test_a_huge_paragraph_never_reaches_the_tokenizer_whole(url, tokenized, path):
    """The tokenizer holds the interpreter's lock, so all other requests would wait for it."""
    if path == "/translate":
        assert requests.post(url + path, json=EN_DE | {"q": PARAGRAPH[:290_000]}).ok
    else:
        assert requests.post(url + path, json={"model": T5, "prompt": PARAGRAPH}).status_code == 400
    assert 0 < max(map(len, tokenized)) < 100_000


@pytest.mark.parametrize("api_key", [None, "key"])
def test_shutting_down_drops_requests_that_have_not_arrived(t5, monkeypatch, api_key):
    parsing, server = Pause(monkeypatch, Translator, "parse"), ExitStack()
    url = server.enter_context(serving(t5, api_key=api_key))
    body = EN_DE | {"q": HOUSE + " " * 1000, "api_key": api_key}
    with server, ThreadPoolExecutor() as pool, ExitStack() as clients:
        starts = [b"", UPLOAD[:30], UPLOAD]
        connections = [clients.enter_context(stalled(url, start)) for start in starts]
        answer = pool.submit(requests.post, f"{url}/translate", json=body)
        wait_for(lambda: parsing.begun)
        stopped = pool.submit(server.close)
        for connection in connections:
            connection.settimeout(30)
            assert connection.recv(1) == b""
        assert not stopped.done()
        parsing.gate.set()
        assert answer.result().json()["translatedText"].strip() == HAUS
        stopped.result(timeout=60)
