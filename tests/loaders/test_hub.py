"""Hub names, against a stand-in hub on this machine."""

import hashlib
import json
import os
import pickle
import re
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import huggingface_hub.constants
import pytest
from tiny import DATA

import specdec

COMMIT, NEWER = "0" * 40, "1" * 40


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


@pytest.fixture
def moving_hub(tiny, tmp_path, monkeypatch):
    """Has two commits, and a tag at the first. `main` moves on once a file has been fetched."""
    commits = {COMMIT: tiny("bart"), NEWER: tiny("bart", seed=1)}
    names = {"main": COMMIT, "first": COMMIT}

    class Hub(BaseHTTPRequestHandler):
        def do_GET(self):
            kind, revision, file = re.search(r"/model/(\w+)/([^/?]+)/?([^?]*)", self.path).groups()
            if (commit := names.get(revision, revision)) not in commits:
                return self.answer(404, b"", {"X-Error-Code": "RevisionNotFound"})
            files = {path.name: path.read_bytes() for path in commits[commit].iterdir()}
            tags = {name: hashlib.sha1(content).hexdigest() for name, content in files.items()}
            if kind == "resolve":
                names["main"] = NEWER if self.command == "GET" else names["main"]
                return self.answer(200, files[file], {"X-Repo-Commit": commit, "ETag": tags[file]})
            tree = [
                {"type": "file", "path": f, "size": len(files[f]), "oid": tags[f]} for f in files
            ]
            about = {"id": "model", "sha": commit, "siblings": [{"rfilename": f} for f in files]}
            self.answer(200, json.dumps(tree if kind == "tree" else about).encode(), {})

        do_HEAD = do_GET

        def answer(self, status, content, headers):
            self.send_response(status)
            for name, value in (headers | {"Content-Length": len(content)}).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(content if self.command == "GET" else b"")

    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever).start()
        address, constants = f"http://127.0.0.1:{hub.server_port}", huggingface_hub.constants
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, address)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        yield commits
        hub.shutdown()


def test_all_files_are_from_one_commit(moving_hub, command, tmp_path):
    def output(generator):
        return generator.generate(["A cat."], max_new_tokens=8)[0]

    old, new = (output(specdec.load(folder)) for folder in moving_hub.values())
    assert old != new
    first = specdec.load("someone/model")
    assert output(first) == old
    assert output(specdec.load("someone/model")) == new
    assert output(pickle.loads(pickle.dumps(first))) == old
    assert output(specdec.load("someone/model", revision=COMMIT)) == old

    (tmp_path / "in").write_text("A cat.")
    generate = ["generate", "someone/model", "-i", tmp_path / "in", "--max-new-tokens", 8]
    code, out, _ = command(*generate, "--format", "jsonl", "--revision", "first")
    assert (code, json.loads(out)["token_ids"]) == (0, old.token_ids)
    code, _, error = command(*generate, "--revision", "third")
    assert (code, "its revision 'third'" in error) == (2, True)


@pytest.mark.parametrize("name", ["generate", "translate", "ngram", "distill", "train", "bench"])
def test_a_revision_of_a_local_model_is_refused(name, command, tiny, tmp_path):
    output = [] if name == "bench" else ["-o", tmp_path / "out"]
    text = [DATA / "sentences.en"] if name == "translate" else ["-i", DATA / "sentences.en"]
    for model in (tiny("bart"), DATA.parent / "checkpoints/multi30k.en-de/verifier.pt"):
        code, _, error = command(name, model, *text, *output, "--revision", "main")
        assert (code, "--revision is for hub names" in error) == (2, True), error
