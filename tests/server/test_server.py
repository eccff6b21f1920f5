"""`specdec serve`, through the clients that people use."""

import json
import re
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from urllib.parse import urlsplit

import openai
import pytest
import requests
from deep_translator import LibreTranslator
from deep_translator.exceptions import AuthorizationException
from document_tools import T5
from libretranslatepy import LibreTranslateAPI
from serving import UPLOAD, metric, serving, stalled, unanswered, wait_for
from tiny import SENTENCES

import specdec
from specdec.documents.translation import Translator

# The client calls its own `completions` deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated")
HOUSE, HAUS = "The house is wonderful.", "Das Haus ist wunderbar."
EN_DE = {"source": "en", "target": "de"}
# Minutes of work.
LONG = " ".join(f"Boat {number} went down the river at dawn." for number in range(20_000))


def test_libretranslate_clients(url):
    libre = LibreTranslateAPI(url)
    assert libre.translate(f"{HOUSE}\n\n{HOUSE}", "en", "de") == f"{HAUS}\n\n{HAUS}"
    assert libre.detect("Das ist ein sehr schönes Haus am Fluss.")[0]["language"] == "de"
    assert {"code": "en", "name": "English", "targets": ["de", "fr", "ro"]} in libre.languages()
    deep = LibreTranslator("auto", "de", api_key="none", custom_url=f"{url}/")
    assert deep.translate_batch([HOUSE, "Yes"]) == [HAUS, "Ja"]


def test_a_list_of_html_with_alternatives(url, t5):
    pages = ["<p>The <b>house</b> is wonderful. We like it.</p>", ""]
    body = {"q": pages, "source": "auto", "target": "de", "format": "html", "alternatives": 2}
    answer = requests.post(f"{url}/translate", json=body).json()
    expected = [t5.translate(page, format="html", target_lang="de").text for page in pages]
    assert answer["translatedText"] == expected
    assert [each["language"] for each in answer["detectedLanguage"]] == ["en", "en"]
    assert [
        len({text, *own}) for text, own in zip(expected, answer["alternatives"], strict=True)
    ] == [3, 1]
    assert all(re.fullmatch("<p>.*<b>.+</b>.*</p>", text) for text in answer["alternatives"][0])


def test_what_libretranslates_page_and_apps_send(url):
    settings = requests.get(f"{url}/frontend/settings").json()
    assert settings["language"]["target"] == {"code": "de", "name": "German"}
    assert settings["filesTranslation"]
    assert {".txt", ".srt"} < set(settings["supportedFilesFormat"])
    assert "/translate_file" in requests.get(f"{url}/spec").json()["paths"]
    assert requests.post(f"{url}/suggest", json={"q": "a", "s": "b"}).status_code == 403
    form = EN_DE | {"q": HOUSE, "format": "", "api_key": "", "secret": "ABC", "alternatives": "20"}
    answer = requests.post(f"{url}/translate", files={k: (None, v) for k, v in form.items()}).json()
    assert answer["translatedText"] == HAUS
    assert 1 < len(answer["alternatives"]) < 8
    answer = requests.post(f"{url}/translate", json=EN_DE | {"q": ["Yes"] * 129}).json()
    assert answer["translatedText"] == ["Ja"] * 129


def test_one_foreign_text_does_not_fail_a_list(url):
    spanish = "Visitamos la ciudad vieja con nuestros amigos el domingo."
    body = {"q": [HOUSE, spanish], "source": "auto", "target": "de", "alternatives": 1}
    answer = requests.post(f"{url}/translate", json=body).json()
    assert answer["translatedText"] == [HAUS, spanish]
    assert answer["warnings"] == [[], ["other_language"]]
    assert [each["language"] for each in answer["detectedLanguage"]] == ["en", "es"]
    assert list(map(len, answer["alternatives"])) == [1, 0]


@pytest.mark.parametrize(
    ("text", "language"),
    [("Nice post", "en"), ("", "en"), (["Das ist mein Haus.", "Wir wohnen hier."], "de")],
)
def test_a_detected_language_is_one_that_is_served(url, text, language):
    assert requests.post(f"{url}/detect", json={"q": text}).json()[0]["language"] == language


def test_cors_is_off_unless_an_origin_is_named(url, t5):
    def allowed(url, origin):
        asking = {"Access-Control-Request-Method": "POST", "Origin": origin}
        asking["Access-Control-Request-Headers"] = "authorization, x-stainless-os"
        answers = [
            requests.options(f"{url}/translate", headers=asking),
            requests.post(f"{url}/translate", json={}, headers={"Origin": origin}),
        ]
        return [answer.headers.get("Access-Control-Allow-Origin") for answer in answers]

    site = "https://example.org"
    assert allowed(url, site) == [None, None]
    with serving(t5, cors_origins=[site]) as other:
        assert allowed(other, site) == [site, site]
        assert allowed(other, "https://example.com") == [None, None]


def test_a_bug_is_logged_without_the_text(url, monkeypatch, caplog):
    monkeypatch.setattr(Translator, "parse", lambda self, text, *_: {}[text])
    answer = requests.post(f"{url}/translate", json=EN_DE | {"q": "My secret"})
    assert (answer.status_code, list(answer.json())) == (500, ["error"])
    assert "KeyError" in caplog.text
    assert "libretranslate.py" in caplog.text
    assert "secret" not in caplog.text + answer.text


def test_forms_as_curl_sends_them(url):
    def ask(body):
        form = {"Content-Type": "application/x-www-form-urlencoded"}
        return requests.post(f"{url}/translate", body.encode(), headers=form).json()[
            "translatedText"
        ]

    assert ask("source=en&target=de&q=Łódź&q=Yes") == ["Łódź", "Ja"]
    assert ask(f"source=auto&target=de&q={HAUS} {HAUS}") == f"{HAUS} {HAUS}"
    assert ask("\n" + json.dumps(EN_DE | {"q": HOUSE})) == HAUS


@pytest.mark.parametrize(
    ("flags", "asked", "options"),
    [
        ({"beam": 3}, {"temperature": 2, "seed": 1}, {"sample": True, "temperature": 2, "seed": 1}),
        ({"beam": 3, "length_penalty": 0.6}, {"beam": 1}, {}),
        ({"sample": True, "top_k": 9}, {"beam": 2}, {"beam": 2}),
        ({"sample": True, "temperature": 9}, {"temperature": 0}, {}),
        (
            {"sample": True, "temperature": 2},
            {"seed": 4},
            {"sample": True, "temperature": 2, "seed": 4},
        ),
    ],
)
def test_a_clients_way_to_decode_replaces_the_commands(t5, flags, asked, options):
    with serving(t5, target_lang="de", max_new_tokens=9, **flags) as url:
        answer = requests.post(f"{url}/v1/completions", json={"model": T5, "prompt": HOUSE} | asked)
    [result] = t5.generate([HOUSE], target_lang="de", max_new_tokens=9, **options)
    assert answer.json()["choices"][0]["text"] == result.text


def test_other_families(tiny):
    body = EN_DE | {"q": "A dog runs."}
    marian = specdec.load(tiny("marian"), drafter="self")
    with serving(marian, max_new_tokens=5) as url:
        expected = marian.translate(body["q"], max_new_tokens=5).text
        assert requests.post(f"{url}/translate", json=body).json()["translatedText"] == expected
        refused = requests.post(f"{url}/translate", json=body | {"alternatives": 1})
        assert "does not draft for beam search" in refused.json()["error"]
    with serving(specdec.load(tiny("nllb")), max_new_tokens=5, target_lang="zh-TW") as url:
        about = requests.get(f"{url}/page/about").json()
        names = {each["code"]: each["name"] for each in about["languages"]}
        assert names[about["pair"][1]] == "Chinese (Traditional)"
        answer = requests.post(f"{url}/translate", json=body | {"q": "Hello", "source": "auto"})
        assert answer.json()["detectedLanguage"]["language"] == "en"


def test_a_stream_ends_with_its_warnings(client):
    *_, last = client.completions.create(model=T5, prompt="Open the window.", stream=True)
    assert last.choices[0].warnings == ["unknown_in_output"]


def test_a_multipart_form(url):
    form = {name: (None, value) for name, value in (EN_DE | {"q": HOUSE}).items()}
    assert requests.post(f"{url}/translate", files=form).json()["translatedText"] == HAUS


@pytest.mark.parametrize(
    ("body", "status", "message"),
    [
        (EN_DE, 400, "q: field required"),
        (EN_DE | {"q": 5}, 400, "q: input should be"),
        (EN_DE | {"q": "a", "target": "es"}, 400, "en to de"),
        (EN_DE | {"q": "a", "format": "pdf"}, 400, "format:"),
        (EN_DE | {"q": "a", "formality": "low"}, 400, "formality: not supported"),
        ({"q": "a", "source": "xx", "target": "xx"}, 400, "target 'xx' is not served"),
        ({"q": "a", "source": "xx", "target": "de"}, 400, "no model translates 'xx'"),
        ({"q": "a", "source": "auto", "target": "xx"}, 400, "target 'xx' is not served"),
        ({"q": HAUS, "source": "auto", "target": "en"}, 400, "is in de"),
        (EN_DE | {"q": "a", "glossary": {"a": " "}}, 400, "blank term"),
        (EN_DE | {"q": "a", "glossary": "terms.tsv"}, 400, "glossary:"),
        (EN_DE | {"q": "a\0"}, 400, "NUL"),
        (EN_DE | {"q": "\ud800"}, 400, "not a JSON object"),
        (EN_DE | {"q": "a" * 2**20}, 413, "over 1,048,576 bytes"),
        (
            {
                "q": "Das ist ein sehr schönes altes Haus am großen Fluss.",
                "source": "auto",
                "target": "fr",
            },
            400,
            "is in de",
        ),
        ([["q", "a"]], 400, "not a JSON object"),
    ],
)
def test_a_bad_translation_request(url, body, status, message):
    answer = requests.post(f"{url}/translate", json=body)
    assert answer.status_code == status
    assert message in answer.json()["error"]


def test_completions(client, t5):
    assert [model.id for model in client.models.list()] == [client.models.retrieve(T5).id] == [T5]
    answer = client.completions.create(
        model=T5, prompt=SENTENCES[:2], max_tokens=4, top_p=1, echo=False
    )
    results = t5.generate(SENTENCES[:2], target_lang="de", max_new_tokens=4)
    assert [choice.text for choice in answer.choices] == [result.text for result in results]
    assert (answer.choices[0].finish_reason, answer.usage.completion_tokens) == ("length", 8)

    drawn = {"temperature": 1.5, "seed": 3}
    answer = client.completions.create(model=T5, prompt=HOUSE, n=3, max_tokens=9, **drawn)
    results = t5.generate(
        [HOUSE], target_lang="de", sample=True, num_samples=3, max_new_tokens=9, **drawn
    )
    assert [choice.text for choice in answer.choices] == [result.text for result in results]
    chunks = client.completions.create(model=T5, prompt=HOUSE, stream=True, temperature=0, seed=1)
    assert "".join(chunk.choices[0].text for chunk in chunks) == HAUS


def test_chat_with_a_task_a_prediction_and_a_stream(client, url):
    french = "La maison est merveilleuse."
    messages = [
        {"role": "system", "content": "translate English to French:"},
        {"role": "user", "content": [{"type": "text", "text": HOUSE}]},
    ]
    passes, prediction = metric(url, "passes_total"), {"type": "content", "content": french}
    answer = client.chat.completions.create(model=T5, messages=messages, prediction=prediction)
    assert (answer.choices[0].message.content, answer.choices[0].finish_reason) == (french, "stop")
    assert metric(url, "passes_total") - passes < answer.usage.completion_tokens / 2
    with client.chat.completions.stream(
        model=T5, messages=messages, stream_options={"include_usage": True}
    ) as stream:
        streamed = stream.get_final_completion()
    assert (streamed.choices[0].message.content, streamed.usage) == (french, answer.usage)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"stop": ["."]}, "stop: not supported"),
        ({"logprobs": 0}, "logprobs: not supported"),
        ({"presence_penalty": 1}, "presence_penalty: not supported"),
        ({"extra_body": {"tool_choice": "required"}}, "tool_choice: not supported"),
        ({"prompt": ["a"] * 129}, "more than the 128"),
        ({"extra_body": {"beam": 9}}, "less than or equal to 8"),
        ({"n": 2}, "needs a temperature"),
        ({"n": 2, "temperature": 1, "stream": True}, "stream takes one"),
        ({"temperature": -1, "stream": True}, "temperature must be"),
        ({"model": "gpt"}, "404.*this server has"),
    ],
)
def test_a_parameter_that_is_not_honoured_is_refused(client, options, message):
    with pytest.raises(openai.APIStatusError, match=message) as raised:
        client.completions.create(**{"model": T5, "prompt": HOUSE} | options)
    assert raised.value.type == "invalid_request_error"


def test_under_load_each_response_is_the_apis(url, client, t5):
    def ask(number):
        text = SENTENCES[number % 12]
        if number % 2:
            return LibreTranslateAPI(url).translate(text, "en", "de")
        chunks = client.completions.create(model=T5, prompt=text, stream=True)
        return "".join(chunk.choices[0].text for chunk in chunks)

    expected = [
        t5.translate(text, target_lang="de").text
        if index % 2
        else t5.generate([text], target_lang="de")[0].text
        for index, text in enumerate(SENTENCES[:12])
    ]
    with ThreadPoolExecutor(24) as clients:
        assert list(clients.map(ask, range(48))) == expected * 4


def test_a_long_document_starves_nobody_and_its_client_frees_its_place(t5):
    short = EN_DE | {"q": HOUSE}
    with serving(t5, max_queue=2) as url:
        with unanswered(url, "/translate", EN_DE | {"q": LONG[:200_000]}):
            wait_for(lambda: metric(url, "output_tokens_total"))
            assert requests.post(f"{url}/translate", json=short).json()["translatedText"] == HAUS
            assert metric(url, "queue_length") == 1
            endless = {"model": T5, "prompt": "ha " * 400, "target_lang": "de", "stream": True}
            with unanswered(url, "/v1/completions", endless):
                wait_for(lambda: metric(url, "queue_length") == 2)
                refused = requests.post(f"{url}/translate", json=short)
                assert (refused.status_code, refused.headers["Retry-After"]) == (429, "1")
        wait_for(lambda: not metric(url, "queue_length"))
        made = metric(url, "output_tokens_total")
        assert requests.post(f"{url}/translate", json=short).ok
        assert metric(url, "output_tokens_total") - made == 6


def test_the_key_is_asked_for_in_each_protocols_way(t5):
    with serving(t5, api_key="sésame") as url:
        assert LibreTranslateAPI(url, "sésame ").translate(HOUSE, "en", "de") == HAUS
        with pytest.raises(AuthorizationException):
            LibreTranslator("en", "de", api_key="other", custom_url=f"{url}/").translate(HOUSE)
        with pytest.raises(openai.AuthenticationError):
            openai.OpenAI(base_url=f"{url}/v1", api_key="other").models.list()
        statuses = [requests.get(url + path).status_code for path in ("/metrics", "/health", "/")]
        assert statuses == [403, 200, 200]
        assert requests.post(f"{url}/page/work", json={"q": "a"}).status_code == 403


def test_the_routes_describe_themselves(url):
    assert requests.get(f"{url}/docs").ok
    paths = requests.get(f"{url}/openapi.json").json()["paths"]
    assert "prediction" in json.dumps(paths["/v1/chat/completions"])
    assert "$defs" not in json.dumps(paths)
    before = metric(url, "request_seconds_count")
    requests.get(f"{url}/health")
    wait_for(lambda: metric(url, "request_seconds_count") >= before + 2)


def test_on_sigterm_the_command_waits_only_for_accepted_work_and_logs_no_text(t5, monkeypatch):
    monkeypatch.setenv("SPECDEC_API_KEY", "key")
    command = [sys.executable, "-m", "specdec", "serve", T5, "--port", "0", "--dtype", "int8"]
    command += ["--cors-origin", "https://Example.org:443/"]
    with (
        subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server,
        ThreadPoolExecutor() as pool,
        ExitStack() as clients,
    ):
        try:
            url = re.search(r"http://127\.0\.0\.1:\d+", server.stderr.readline())[0]
            key, text = {"Authorization": "Bearer key"}, LONG[:3000]
            origin = {"Origin": "https://example.org"}
            assert requests.get(url, headers=origin).headers["Access-Control-Allow-Origin"]
            unused = EN_DE | {"q": HOUSE, "glossary": {"secret": "Geheimnis"}}
            assert requests.post(f"{url}/translate", json=unused, headers=key).ok
            clients.enter_context(stalled(url, UPLOAD))
            answer = pool.submit(
                requests.post, f"{url}/translate", params=EN_DE | {"q": text}, headers=key
            )
            wait_for(lambda: "queue_length 1.0" in requests.get(f"{url}/metrics", headers=key).text)
        finally:
            server.send_signal(signal.SIGTERM)
        assert answer.result().json()["translatedText"] == t5.translate(text, target_lang="de").text
        assert server.wait(timeout=60) == 143
        drafters, suggestion = server.stderr.read().splitlines()
        assert drafters.endswith("trained drafters: t5-small.en-de")
        assert "no trained drafter for fr or ro" in suggestion
        assert f"train {T5} -i YOUR_TEXT --source-lang en --target-lang fr --min" in suggestion


def test_a_port_that_is_taken_is_one_line(command, url):
    code, _, err = command("serve", T5, "--port", urlsplit(url).port)
    assert (code, len(err.splitlines())) == (2, 1)
    assert "cannot listen" in err
