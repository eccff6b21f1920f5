"""The page and `/docs` in Chromium, direct and behind nginx with the manual's configuration."""

import json
import re
import shutil
import socket
import subprocess
from contextlib import ExitStack

import pytest
import requests
from playwright.sync_api import expect
from serving import serving, wait_for
from tiny import DATA

MANUAL = (DATA.parent / "docs/server.md").read_text("utf-8")
HOUSE, HAUS = "The house is wonderful.", "Das Haus ist wunderbar."
expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def servers(t5):
    with ExitStack() as stack:
        yield [stack.enter_context(serving(t5, api_key="key")) for _ in range(2)]


@pytest.fixture(scope="module")
def proxy(servers, tmp_path_factory):
    nginx = shutil.which("nginx") or shutil.which("/usr/sbin/nginx") or pytest.skip("needs nginx")
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    [site] = re.findall(r"```nginx\n(.*?)```", MANUAL, re.DOTALL)
    upstreams = (url.removeprefix("http://") for url in servers)
    site = re.sub(r"127\.0\.0\.1:800\d", lambda _: next(upstreams), site)
    site = site.replace("listen 8080", f"listen {address}")
    folder = tmp_path_factory.mktemp("nginx")
    kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    paths = "".join(f"{kind}_temp_path {kind};" for kind in kinds)
    alone = "daemon off; master_process off; pid nginx.pid; events {}"
    (folder / "nginx.conf").write_text(f"{alone} http {{ {paths} {site} }}")
    with subprocess.Popen([nginx, "-p", folder, "-c", "nginx.conf", "-e", "stderr"]) as process:
        try:
            wait_for(lambda: (folder / "nginx.pid").exists() or process.poll())
            yield f"http://{address}/specdec"
        finally:
            process.terminate()


@pytest.fixture
def offline(page):
    """The page, which may ask only the server that it is on."""
    outside = []
    page.route(re.compile(r"^https?://(?!127\.0\.0\.1:)"), lambda r: outside.append(r) or r.abort())
    yield page
    assert not outside


def test_a_result_is_found_whichever_server_has_it(proxy):
    form = {"source": "en", "target": "de", "api_key": "key"}
    answer = requests.post(f"{proxy}/translate_file", form, files={"file": ("a.txt", HOUSE)})
    address = answer.json()["translatedFileUrl"]
    assert address.startswith(f"{proxy}/download_file/")
    assert [requests.get(address).text for _ in range(4)] == [HAUS] * 4
    assert requests.get(f"{proxy}/download_file/none").status_code == 404


def test_the_page_behind_a_proxy(proxy, offline):
    offline.goto(proxy)
    offline.get_by_label("API key").fill("key")
    offline.get_by_label("Source text").fill(HOUSE)
    expect(offline.locator("#output")).to_have_text(HAUS)
    file = {"name": "a.txt", "mimeType": "text/plain", "buffer": HOUSE.encode()}
    offline.locator("#chooser").set_input_files(file)
    expect(offline.get_by_role("link", name="Download a_de.txt")).to_be_visible()


@pytest.mark.parametrize("way", ["direct", "proxy"])
def test_the_examples_of_the_docs_run_offline_with_the_key(way, request, servers, offline):
    url = request.getfixturevalue("proxy") if way == "proxy" else servers[0]
    offline.goto(f"{url}/docs")
    offline.get_by_role("button", name="Authorize").first.click()
    offline.locator(".auth-container input").fill("key")
    offline.locator(".auth-container input").press("Enter")
    offline.locator(".close-modal").click()
    described = requests.get(f"{url}/openapi.json").json()["paths"]
    paths = [path for path, own in described.items() if '"example"' in json.dumps(own)]
    assert len(paths) == 6
    for path in paths if way == "direct" else ["/translate"]:
        block = offline.locator(".opblock", has=offline.locator(f'[data-path="{path}"]'))
        block.locator(".opblock-summary-control").click()
        if path == "/translate_file":
            file = {"name": "a.txt", "mimeType": "text/plain", "buffer": HOUSE.encode()}
            block.locator("input[type=file]").set_input_files(file)
        with offline.expect_response(re.compile(re.escape(url + path.partition("{")[0]))) as answer:
            block.get_by_role("button", name="Execute").click()
        assert answer.value.ok, (path, answer.value.text())
        if "completions" in path or path == "/translate":
            assert HAUS in answer.value.text()


def test_the_manuals_systemd_unit_is_valid(tmp_path):
    analyze = shutil.which("systemd-analyze") or pytest.skip("needs systemd")
    [unit] = re.findall(r"```ini\n(.*?)```", MANUAL, re.DOTALL)
    path = tmp_path / "specdec.service"
    path.write_text(unit.replace("/opt/specdec/bin/specdec", shutil.which("true")))
    done = subprocess.run([analyze, "verify", path], capture_output=True, text=True)
    assert done.returncode == 0
    assert "specdec" not in done.stdout + done.stderr
