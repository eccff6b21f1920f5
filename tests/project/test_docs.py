"""The manual against the code. Commands in `console` blocks are run, and slow ones go elsewhere."""

import os
import re
import subprocess
import sys
from dataclasses import fields
from pathlib import Path

import pytest
from tiny import DATA

from specdec.cli.main import main
from specdec.options import Options, flag

ROOT = DATA.parent
PAGES = {
    path: path.read_text("utf-8") for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
}


def blocks(language):
    return [
        pytest.param(block, id=page.name)
        for page, text in PAGES.items()
        for block in re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)
    ]


@pytest.mark.parametrize("example", blocks("python"))
def test_the_python_example_runs(example, capsys):
    exec(example, {})
    assert "Das Haus ist wunderbar." in capsys.readouterr().out


@pytest.mark.parametrize("session", blocks("console"))
def test_the_commands_print_what_is_shown(session, tmp_path):
    for name in ("checkpoints", "data", "fairseq_plugins"):
        (tmp_path / name).symlink_to(ROOT / name)
    path = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    for exchange in re.split(r"^\$ ", session.replace("\\\n", ""), flags=re.MULTILINE)[1:]:
        command, *shown = exchange.splitlines()
        shell = ["bash", "-o", "pipefail", "-c", command]
        done = subprocess.run(
            shell, cwd=tmp_path, env=os.environ | path, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        for line in shown:
            assert line.removesuffix("…").rstrip() in done.stdout + done.stderr


def test_every_flag_in_the_help_is_documented(capsys):
    def shown(*command):
        with pytest.raises(SystemExit):
            main([*command, "--help"])
        return capsys.readouterr().out

    commands = re.findall(r"^    ([a-z]+)\b", shown(), re.MULTILINE)
    flags = set(re.findall(r"^  (?:-\w \w+, )?(--[a-z-]+)", "".join(map(shown, commands)), re.M))
    # A rule is a Python function, which only the API and fairseq's commands take.
    assert {flag(field.name) for field in fields(Options)} - flags == {"--acceptance"}
    # These two go by -i and -o.
    assert flags - set(re.findall(r"--[a-z-]+", "".join(PAGES.values()))) <= {"--input", "--output"}


def test_every_link_leads_somewhere():
    cards = {path: path.read_text("utf-8") for path in ROOT.glob("checkpoints/*/README.md")}
    changelog = {ROOT / "CHANGELOG.md": (ROOT / "CHANGELOG.md").read_text("utf-8")}
    for page, text in (PAGES | cards | changelog).items():
        for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
            target = page.parent / name if name else page
            assert target.exists(), f"{page.name}: {name}"
            headings = (
                re.findall(r"^#+ (.+)", target.read_text("utf-8"), re.MULTILINE) if anchor else []
            )
            anchors = [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]
            assert not anchor or anchor in anchors, f"{page.name}: {name}#{anchor}"
