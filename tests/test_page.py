"""The page at `/`, in Chromium."""

import shutil
from urllib.parse import urlsplit

import pytest
from documents import T5
from playwright.sync_api import expect, sync_playwright
from serving import serving
from tiny import ARTICLE

import specdec

pytestmark = pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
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


def test_typing_sends_only_the_changed_sentence_with_its_hint(t5, page):
    sent, output = [], page.locator("#output")
    page.on("request", lambda request: sent.append(request))
    with serving(t5, target_lang="de") as url:
        page.goto(url)
        page.get_by_label("Source text").fill("Mr. Smith is here. The house is small")
        expect(output).to_have_text("Herr Smith ist hier. Das Haus ist klein")
        assert all(request.url.startswith(url) for request in sent)
        sent.clear()
        page.keyboard.type(" and old.")
        expect(output).to_have_text("Herr Smith ist hier. Das Haus ist klein und alt.")
        assert all(each.post_data_json["q"].startswith("The house") for each in sent)
        assert sent[0].post_data_json["hint"] == "Das Haus ist klein"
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
        page.get_by_label("Source text").fill("Open the window.\n<img src=x onerror=alert(1)>")
        expect(page.locator("#output")).to_contain_text("Fenster.\n<img src=x onerror=alert(1)>")
        expect(page.locator("#warnings")).to_contain_text("a character is missing")
        assert page.locator("img").count() == 0
        assert page.evaluate("document.documentElement.scrollWidth") == 340
    page.get_by_label("Source text").fill("Good morning.")
    expect(page.get_by_role("alert")).to_contain_text("not answering")
    with serving(t5, port=urlsplit(url).port):
        expect(page.locator("#output")).to_have_text("Guten Morgen.")
        expect(page.get_by_role("alert")).to_be_hidden()
