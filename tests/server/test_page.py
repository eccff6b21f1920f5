"""The page at `/`, in Chromium."""

import shutil
import textwrap
from urllib.parse import urlsplit

import pytest
import requests
from document_tools import T5
from playwright.sync_api import expect, sync_playwright
from serving import serving
from tiny import ARTICLE

import specdec
from specdec.preprocess import Preprocessor

pytestmark = pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
RECORD_OUTPUTS = """
    const output = document.getElementById("output");
    window.outputs = [];
    new MutationObserver(() => outputs.push(output.textContent)).observe(output, {childList: true});
"""
expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def t5():
    return specdec.load(T5, dtype="int8", device="cpu")


@pytest.fixture
def page():
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET)
        page, errors = browser.new_page(permissions=["clipboard-read", "clipboard-write"]), []
        page.on("pageerror", lambda error: errors.append(error))
        yield page
        assert not errors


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
        previews = set(page.evaluate("outputs")) - {"", result}
        assert previews
        assert all(map(result.startswith, previews))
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
            memory = {key: entry | fault for key, entry in first["memory"].items()}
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
        expect(page.locator("#figures")).to_contain_text("tokens in")

        for key in ("Tab", "Tab", "Space", "Tab", "Enter"):  # the switch, then the copy button
            page.keyboard.press(key)
        expect(page.locator(".marked .drafted").first).to_be_visible()
        expect(page.locator("#copy")).to_have_text("Copied")
        assert page.evaluate("navigator.clipboard.readText()") == output.text_content()

        page.get_by_label("Target language").select_option("Summary")
        page.get_by_label("Source text").fill(ARTICLE)
        expect(output).to_have_text(t5.summarize(ARTICLE).text)


def test_on_a_phone_markup_stays_text_and_a_server_that_is_down_is_named(t5, page):
    page.set_viewport_size({"width": 340, "height": 700})
    with serving(t5, target_lang="de") as url:
        page.goto(url)
        french = "Nous avons visité la vieille ville avec nos amis."
        text = f"{french}\n\nOpen the window.\n<img src=x onerror=alert(1)>"
        page.get_by_label("Source text").fill(text)
        expect(page.locator("#output")).to_contain_text("Fenster.\n<img src=x onerror=alert(1)>")
        expect(page.locator("#warnings")).to_contain_text("language")
        assert "".join(page.locator(".flagged").all_text_contents()) == french
        assert page.locator("img").count() == 0
        assert page.evaluate("document.documentElement.scrollWidth") == 340
    page.get_by_label("Source text").fill("Good morning.")
    expect(page.get_by_role("alert")).to_contain_text("not answering")
    with serving(t5, port=urlsplit(url).port):
        expect(page.locator("#output")).to_have_text("Guten Morgen.")
        expect(page.get_by_role("alert")).to_be_hidden()
