import shlex
import shutil

import pytest
from release_tools import lay_out


@pytest.fixture
def stored(request, tmp_path, monkeypatch):
    """The test runs in a copy of what the release that its module names wrote."""
    shutil.copytree(request.module.RELEASED, tmp_path, dirs_exist_ok=True)
    lay_out(tmp_path)
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def run(command, stored):
    """Runs a `specdec` command line that must succeed, and gives its stdout."""

    def run(line):
        code, out, err = command(*shlex.split(line))
        assert code == 0, err
        return out

    return run
