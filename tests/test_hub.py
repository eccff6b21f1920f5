"""Hub names, against a stand-in hub on this machine that is silent or refuses."""

import os
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

COMMIT = "0" * 40


@pytest.fixture
def generate(tmp_path):
    """Runs `specdec generate` on a hub name. Only `someone/gated` gets an answer."""
    ended = threading.Event()

    class Hub(BaseHTTPRequestHandler):
        def do_GET(self):
            if "gated" not in self.path:
                ended.wait()
                return
            self.send_response(401)
            self.send_header("X-Error-Code", "GatedRepo")
            self.send_header("X-Error-Message", "Ask its owner for access.")
            self.send_header("Content-Length", "0")
            self.end_headers()

        do_HEAD = do_GET

    def run(name):
        settings = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HUB_OFFLINE": "0"}
        environment = os.environ | settings | {"HF_HUB_CACHE": str(tmp_path)}
        command = [sys.executable, "-m", "specdec", "generate", name, "--max-new-tokens", "3"]
        return subprocess.run(
            command, input="A cat.\n", capture_output=True, text=True, env=environment, timeout=120
        )

    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever).start()
        yield run
        ended.set()
        hub.shutdown()


def test_a_cached_model_loads_when_the_hub_never_answers(generate, tiny, tmp_path):
    repository = tmp_path / "models--someone--model"
    shutil.copytree(tiny("bart"), repository / "snapshots" / COMMIT)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(COMMIT)
    done = generate("someone/model")
    assert (done.returncode, done.stdout.count("\n")) == (0, 1), done.stderr


def test_a_refusal_has_the_hubs_explanation(generate):
    done = generate("someone/gated")
    assert done.returncode == 2
    assert "gated repo" in done.stderr
    assert "Ask its owner for access." in done.stderr
