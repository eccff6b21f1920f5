import shutil

import openai
import pytest
from document_tools import T5
from playwright.sync_api import sync_playwright
from serving import serving

import specdec

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]


@pytest.fixture(scope="package")
def t5():
    return specdec.load(T5, dtype="int8", device="cpu")


@pytest.fixture(scope="module")
def url(t5):
    with serving(t5, target_lang="de") as url:
        yield url


@pytest.fixture
def client(url):
    with openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0) as client:
        yield client


@pytest.fixture(scope="module")
def browser():
    path = shutil.which("chromium") or pytest.skip("needs chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=QUIET)


@pytest.fixture
def page(browser):
    page, errors = browser.new_page(permissions=["clipboard-read", "clipboard-write"]), []
    page.on("pageerror", lambda error: errors.append(error))
    yield page
    page.close()
    assert not errors
