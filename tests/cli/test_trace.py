"""`--trace`, and the benchmark's page."""

import json
import re
import sys
from html.parser import HTMLParser

import pytest
from fairseq_tools import CAPTIONS, DRAFTER, VERIFIER
from tiny import DATA

from specdec.cli.console import show_trace
from specdec.evaluation.bench.page import render_page

TEXT = DATA / "captions.en"
HOSTILE = "<script>alert('&amp;')</script> $\\frac$"


def test_a_trace_spells_the_output_pass_by_pass(command):
    flags = [
        "generate",
        VERIFIER,
        "-i",
        TEXT,
        "--drafter",
        DRAFTER,
        "--block-size",
        4,
        "--format",
        "jsonl",
    ]
    _, out, err = command(*flags, "--trace")
    assert out == command(*flags, "--batch-size", 1)[1]
    traces = re.split(r"^line \d+: .*\n", err.rpartition("specdec:")[0], flags=re.MULTILINE)[1:]
    for trace, row in zip(traces, map(json.loads, out.splitlines()), strict=True):
        passes = [line[13:] for line in trace.splitlines()]
        written = re.sub(r"\[-.*?-\]|\{\+|\+\}", "", "".join(passes))
        assert (written, len(passes)) == (row["text"] + "</s>", row["passes"])
    assert re.search(r" [0-3]/4 .*\[-.+-\]\{\+.+\+\}", err)
    assert "cannot go with --beam" in command(*flags, "--trace", "--beam", 2)[2]


@pytest.mark.parametrize(("no_color", "has_colour"), [("", True), ("1", False)])
def test_colour_adds_to_the_marks(no_color, has_colour, capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("NO_COLOR", no_color)
    one = {"kept": "a\x1b[2J\n", "rejected": " b", "own": " c", "kept_count": 1, "drafted_count": 2}
    show_trace("line 1", [one])
    shown = capsys.readouterr().err
    assert ("\x1b" in shown) == has_colour
    assert re.sub("\x1b\\[[\\d;]*m", "", shown).endswith("a\\x1b[2J\\n[- b-]{+ c+}\n")


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.links, self.text = [], [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name.endswith(("href", "src"))]

    def handle_data(self, data):
        self.text += data


def test_the_page_stands_alone_and_text_stays_text(command, tmp_path):
    (tmp_path / "text").write_text("\n".join([HOSTILE, "", *CAPTIONS[:3]]))
    (tmp_path / "ref").write_text(
        "\n".join(["x", "y", *(DATA / "captions.de").read_text().split("\n")[:3]])
    )
    flags = ["-i", tmp_path / "text", "-r", tmp_path / "ref", "--drafter", DRAFTER, "--threads", 1]
    flags += ["--beam", 2, "--beta", 3, "--report", tmp_path / "page", "--json", tmp_path / "json"]
    code, table, err = command("bench", VERIFIER, *flags)
    assert code == 0, err
    report = json.loads((tmp_path / "json").read_text())
    plain, drafted, greedy, relaxed = report["systems"]
    assert (drafted["equal_to_greedy"], greedy["tokens_per_pass"], relaxed["lossy"]) == (4, 1, True)
    assert plain["quality"] == drafted["quality"]
    assert plain["quality"]["score"] > 10
    assert [point["batch_size"] for point in plain["by_batch_size"]] == [1, 4]
    assert (
        sum(n * count for n, count in enumerate(relaxed["passes_by_yield"], 1)) == relaxed["tokens"]
    )
    assert "batch 4" in table

    relaxed["name"] = HOSTILE
    for html in ((tmp_path / "page").read_text(), render_page(report)):
        page = Page(html)
        assert (page.tags.count("svg"), page.tags.count("details")) == (4, 3)
        assert "script" not in page.tags
        assert all(link.startswith("#") for link in page.links)
        assert f"line 1: {HOSTILE}" in page.text
    assert page.text.count(HOSTILE) > 5
