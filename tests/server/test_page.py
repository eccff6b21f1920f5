"""The page at `/`, in Chromium."""

import json
import textwrap
import threading
from urllib.parse import urlsplit

import pytest
import requests
from playwright.sync_api import expect
from serving import serving
from tiny import ARTICLE

from specdec.documents.result import DocumentResult, Passage
from specdec.documents.translation import Translator
from specdec.preprocess import Preprocessor
from specdec.server.marking import runs

RECORD_OUTPUTS = """
    const output = document.getElementById("output");
    const [copy, progress] = ["copy", "progress"].map((id) => document.getElementById(id));
    window.outputs = [];
    new MutationObserver(() => {
        const rest = output.querySelector(".pending")?.textContent;
        if (!rest) return;
        const share = output.scrollTop / (output.scrollHeight - output.clientHeight);
        const done = output.textContent.slice(0, -rest.length);
        outputs.push({done, rest, share, canCopy: !copy.disabled, progress: progress.value});
    }).observe(output, {childList: true});
"""
RECORD_CHANGES = """node => {
    window.changes = [];
    const all = {attributes: true, childList: true};
    new MutationObserver(() => changes.push(node.textContent)).observe(node, all);
}"""
DRAG = """([name, text]) => {
    const dragged = new DataTransfer();
    dragged.items.add(new File([text], name));
    return dragged;
}"""
expect.set_options(timeout=60_000)


@pytest.fixture
def decoded(monkeypatch):
    """The inputs that reach the engine."""
    inputs, source = [], Preprocessor.source
    monkeypatch.setattr(
        Preprocessor, "source", lambda self, given: inputs.append(given) or source(self, given)
    )
    return inputs


def translated(url, text):
    body = {"q": text, "source": "en", "target": "de"}
    return requests.post(f"{url}/translate", json=body).json()["translatedText"]


def shown(page, text):
    page.get_by_label("Source text").fill(text)
    expect(page.locator("#output")).to_have_attribute("aria-busy", "false")
    return page.locator("#output").text_content()


def test_the_page_shows_what_translate_gives(t5, page):
    link = "https://example.org/t?lang=en&day=1"
    wrapped = textwrap.fill("We met the new teacher from London in the old Town Hall. " * 3, 38)
    with serving(t5, target_lang="de") as url:
        page.goto(url)
        for text, kept in [
            (f"Read {link} today. The house is small.", link),
            (wrapped, "\n"),
            ("The test fails if a != b. The house is small.", "!="),
            ("  Good morning!\n\n\n> The house is small.\n", "\n\n\n> "),
        ]:
            assert shown(page, text) == translated(url, text) != text
            assert kept in page.locator("#output").text_content()


def test_a_long_text_comes_in_previews_and_no_sentence_is_decoded_twice(t5, page, decoded):
    lines = [f"We saw {number} boats on the river at dawn." for number in range(2, 30)]
    text = " ".join(lines[:14]) + "\n\n" + "\n\n".join(lines[14:])
    with serving(t5, target_lang="de") as url:
        page.goto(url)
        page.evaluate(RECORD_OUTPUTS)
        result = shown(page, text)
        assert [given.text for given in decoded] == lines
        previews = page.evaluate("outputs")
        assert previews
        for preview in previews:
            assert result.startswith(preview["done"])
            assert text.endswith(preview["rest"])
            assert preview["progress"] == pytest.approx(1 - len(preview["rest"]) / len(text))
            assert preview["share"] > 0.9  # the caret is at the source's end
            assert not preview["canCopy"]
        expect(page.locator("#copy")).to_be_in_viewport()
        page.locator("#output").evaluate("pane => pane.scrollTo(0, 0)")
        page.wait_for_function("() => !document.getElementById('source').scrollTop")
        assert result == translated(url, text)

        decoded.clear()
        edited = text.replace("9 boats", "9 ships", 1)
        result = shown(page, edited)
        assert [given.text for given in decoded] == ["We saw 9 ships on the river at dawn."]
        assert result == translated(url, edited)


def test_a_memory_that_the_model_cannot_have_written_is_dropped(t5):
    with serving(t5, target_lang="de") as url:
        first = requests.post(f"{url}/page/work", json={"q": "Good morning."}).json()
        for fault in ({"tokens": [10**9]}, {"tokens": [-1]}, {"warnings": ["none such"]}):
            memory = [{key: entry | fault for key, entry in first["memory"][0].items()}]
            again = requests.post(f"{url}/page/work", json={"q": "Good morning.", "memory": memory})
            assert "".join(text for text, *_ in again.json()["runs"]) == "Guten Morgen."


def test_typing_decodes_only_the_changed_sentence_with_its_hint(t5, page, decoded):
    sent, output = [], page.locator("#output")
    page.on("request", lambda request: sent.append(request))
    with serving(t5, target_lang="de") as url:
        page.goto(url)
        page.get_by_label("Source text").fill("Mr. Smith is here. The house is small")
        expect(output).to_have_text("Herr Smith ist hier. Das Haus ist klein")
        assert all(request.url.startswith(url) for request in sent)
        decoded.clear()
        page.keyboard.type(" and old.")
        expect(output).to_have_text("Herr Smith ist hier. Das Haus ist klein und alt.")
        assert all(given.text.startswith("The house") for given in decoded)
        assert decoded[0].hint == "Das Haus ist klein"
        expect(page.locator("#status")).to_contain_text("tokens in")

        page.get_by_label("Show drafted").check()
        expect(page.locator(".marked .drafted").first).to_be_visible()
        expect(page.locator("#legend")).to_contain_text("guessed ahead")
        page.get_by_role("button", name="Copy").press("Enter")
        expect(page.locator("#copy")).to_have_text("Copied")
        assert page.evaluate("navigator.clipboard.readText()") == output.text_content()

        page.get_by_label("Target language").select_option("French")
        page.reload()
        expect(page.get_by_label("Target language")).to_have_value("fr")
        expect(page.locator("#legend")).to_be_visible()
        page.get_by_label("Summarize").check()
        page.get_by_label("Source text").fill(ARTICLE)
        expect(output).to_have_text(t5.summarize(ARTICLE).text)


def test_on_a_phone_markup_stays_text_and_a_server_that_is_down_is_named(t5, page):
    page.set_viewport_size({"width": 320, "height": 640})
    with serving(t5, target_lang="de") as url:
        page.goto(url)
        french = "Nous avons visité la vieille ville avec nos amis."
        text = f"{french}\n\nOpen the window.\n<img src=x onerror=alert(1)>"
        page.get_by_label("Source text").fill(text)
        expect(page.locator("#output")).to_contain_text("Fenster.\n<img src=x onerror=alert(1)>")
        page.get_by_role("button", name="not in the source language").click()
        expect(page.locator(".flagged")).to_have_text(french)
        expect(page.locator(".flagged")).to_be_focused()
        assert page.locator("img").count() == 0
        assert page.evaluate("document.documentElement.scrollWidth") == 320
        for control in page.locator("select, button, header a, label").filter(visible=True).all():
            expect(control).to_be_in_viewport(ratio=1)
            assert control.bounding_box()["height"] >= 44
        assert page.get_by_label("Target language").bounding_box()["width"] > 100
    page.get_by_label("Source text").fill("Good morning.")
    expect(page.get_by_role("alert")).to_contain_text("not answering")
    expect(page.locator("#copy")).to_be_disabled()
    with serving(t5, port=urlsplit(url).port):
        expect(page.locator("#output")).to_have_text("Guten Morgen.")
        expect(page.get_by_role("alert")).to_be_hidden()


@pytest.mark.parametrize("fault", ["500", "proxy", "frozen", "cut"])
def test_after_a_failure_the_gap_is_marked_and_tried_again(url, page, fault):
    def fail(route):
        if fault == "500":
            route.fulfill(status=500, json={"error": "the server failed"})
        elif fault == "proxy":
            route.fulfill(status=503, body="<html>\n<h1>Service Unavailable</h1>")
        elif fault == "cut":
            route.fulfill(body=route.fetch().text().splitlines()[0] + "\n")

    text = " ".join(f"We saw {number} boats on the river." for number in range(2, 13))
    page.clock.install()
    page.goto(url)
    # The jump in time would make the page give up on its first request.
    expect(page.locator("#models")).not_to_be_empty()
    page.clock.pause_at(page.evaluate("Date.now()") / 1000 + 60)
    page.route("**/page/work", fail, times=1)
    with page.expect_request("**/page/work"):
        page.get_by_label("Source text").fill(text)
    if fault == "frozen":
        page.clock.run_for(10_500)
    expect(page.get_by_role("alert")).to_contain_text("Trying again")
    gap = page.locator(".failed .pending").text_content()
    assert text.endswith(gap)
    assert (gap == text) == (fault != "cut")
    expect(page.locator("#copy")).to_be_disabled()
    page.clock.run_for(1000)
    expect(page.locator("#output")).to_have_text(translated(url, text))
    expect(page.get_by_role("alert")).to_be_hidden()
    expect(page.locator("#copy")).to_be_enabled()


def test_slow_work_has_a_pulse(url, monkeypatch):
    gate, parse = threading.Event(), Translator.parse
    monkeypatch.setattr(Translator, "parse", lambda *given: gate.wait(60) and parse(*given))
    monkeypatch.setattr("specdec.server.page._PULSE_SECONDS", 0.01)
    with requests.post(f"{url}/page/work", json={"q": "Yes"}, stream=True) as answer:
        lines = map(json.loads, answer.iter_lines(chunk_size=None))
        assert next(lines) == {"pulse": [0, 0]}
        gate.set()
        assert "".join(text for text, *_ in list(lines)[-1]["runs"]) == "Ja"


def test_a_missing_key_is_one_steady_message(t5, page):
    sent, alert = [], page.get_by_role("alert")
    with serving(t5, api_key="key") as url:
        page.goto(url)
        expect(alert).to_have_text("Enter the API key to begin.")
        page.on("request", lambda request: sent.append(request))
        alert.evaluate(RECORD_CHANGES)
        page.get_by_label("Source text").press_sequentially("Yes")
        assert (sent, page.evaluate("changes")) == ([], [])
        page.get_by_label("API key").fill("wrong")
        expect(alert).to_contain_text("wrong")
        page.get_by_label("API key").fill("key ")
        expect(page.locator("#output")).to_have_text("Ja")


def test_a_dropped_file_is_translated_or_summarized(url, t5, page):
    def drop(name, text):
        dragged = page.evaluate_handle(DRAG, [name, text])
        page.dispatch_event("#source", "drop", {"dataTransfer": dragged})

    page.goto(url)
    expect(page.get_by_label("Target language")).to_be_visible()
    french = "Nous avons visité la vieille ville avec nos amis."
    drop("<img src=x>.md", f"# Good morning\n\n{french}\n")
    with page.expect_download() as download:
        page.get_by_role("link", name="Download <img src=x>_de.md").click()
    assert download.value.path().read_text("utf-8") == f"# Guten Morgen\n\n{french}\n"
    expect(page.locator("#output p")).to_have_text(f"Line 3: {french}")

    drop("list.csv", "id,text\n1,Good morning\n")
    expect(page.get_by_role("alert")).to_contain_text("column")
    page.get_by_label("Columns").fill("text")
    page.get_by_label("Columns").press("Enter")
    expect(page.get_by_role("link", name="Download list_de.csv")).to_be_visible()

    page.get_by_label("Summarize").check()
    article = {"name": "a.txt", "mimeType": "text/plain", "buffer": ARTICLE.encode()}
    page.locator("#chooser").set_input_files(article)
    expect(page.locator("#output")).to_have_text(t5.summarize(ARTICLE).text)
    page.get_by_role("button", name="Close file").click()
    expect(page.get_by_label("Source text")).to_be_focused()


def test_a_short_passage_is_marked_where_it_stands():
    passage = Passage(line=2, source="Haus", output="Haus", warnings=("untranslated",))
    result = DocumentResult(text="Das Haus ist alt.\nHaus", flagged=(passage,))
    assert runs(result, []) == [("Das Haus ist alt.\n", False, None), ("Haus", False, 0)]
