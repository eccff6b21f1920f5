"""The manual against the code."""

import re
from dataclasses import fields

import pytest
from tiny import DATA

from specdec.options import Options, flag

DOCS = DATA.parent / "docs"


@pytest.mark.parametrize("page", ["decoding.md", "sampling.md", "architecture.md"])
def test_the_python_example_runs(page, capsys):
    [example] = re.findall(r"```python\n(.*?)```", (DOCS / page).read_text("utf-8"), re.DOTALL)
    exec(example, {})
    assert "Das Haus ist wunderbar." in capsys.readouterr().out


def test_every_option_is_documented():
    pages = "".join((DOCS / page).read_text("utf-8") for page in ("decoding.md", "sampling.md"))
    documented = set(re.findall(r"--[a-z-]+", pages))
    assert {flag(field.name) for field in fields(Options)} <= documented
