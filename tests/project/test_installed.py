"""What must work wherever specdec is installed. The workflow runs this on each system's wheel."""

import ast
import json
import re
import subprocess
import sys
from pathlib import Path
from urllib.request import urlopen

import specdec
from specdec.kernels.bindings import find_library

COMMAND = [sys.executable, "-m", "specdec"]
T5 = "google-t5/t5-small"
UNIX_ONLY = {"fcntl", "grp", "posix", "pty", "pwd", "resource", "syslog", "termios", "tty"}


def test_the_kernels_are_there_except_on_windows():
    assert (find_library() is None) == (sys.platform == "win32")


def test_no_module_starts_by_importing_what_windows_lacks():
    for path in Path(specdec.__file__).parent.rglob("*.py"):
        for node in ast.parse(path.read_bytes()).body:
            if isinstance(node, ast.Import | ast.ImportFrom):
                names = {vars(node).get("module"), *(each.name for each in node.names)}
                assert not names & UNIX_ONLY, path


def test_translate(tmp_path):
    (tmp_path / "in.md").write_bytes(b"# The house is wonderful.\n")
    translate = ["translate", T5, "in.md", "-o", "out.md", "--target-lang", "de", "--dtype", "int8"]
    subprocess.run([*COMMAND, *translate], cwd=tmp_path, check=True)
    assert (tmp_path / "out.md").read_bytes() == b"# Das Haus ist wunderbar.\n"


def test_serve(tmp_path):
    serve = [*COMMAND, "serve", T5, "--port", "0"]
    with subprocess.Popen(serve, cwd=tmp_path, stderr=subprocess.PIPE, text=True) as server:
        try:
            address = next(m[0] for line in server.stderr if (m := re.search(r"http://\S+", line)))
            asked = b"q=The+house+is+wonderful.&source=en&target=de"
            with urlopen(f"{address.rstrip('/')}/translate", asked) as answer:
                assert json.load(answer)["translatedText"] == "Das Haus ist wunderbar."
        finally:
            server.terminate()
