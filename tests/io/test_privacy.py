"""An output is no more readable than its source."""

import os
import shutil
import stat
from pathlib import Path

import pytest
from fairseq_tools import VERIFIER
from tiny import DATA

from specdec.resuming.output import OutputFolder


@pytest.fixture(autouse=True)
def source(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    before = os.umask(0o022)
    yield Path(shutil.copyfile(DATA / "captions.en", "in.txt"))
    os.umask(before)


def mode(path):
    return stat.S_IMODE(os.stat(path).st_mode)


@pytest.mark.parametrize(
    ("given", "expected"), [(0o600, 0o600), (0o400, 0o600), (0o640, 0o640), (0o444, 0o644)]
)
@pytest.mark.parametrize(
    "arguments",
    [
        "generate -i in.txt",
        "translate in.txt --report report",
        "rescore -i in.txt -t in.txt",
        "ngram -i in.txt",
    ],
)
def test_an_output_has_its_sources_readers(arguments, given, expected, source, command):
    source.chmod(given)
    name, *flags = arguments.split()
    assert command(name, VERIFIER, *flags, "-o", "out")[0] == 0
    written = [path for path in Path().rglob("*") if path.is_file() and path != source]
    assert set(map(mode, written)) == {expected}


def test_an_older_output_loses_the_readers_that_the_source_lacks(source, command):
    source.chmod(0o600)
    Path("out").write_text("old\n")
    assert command("generate", VERIFIER, "-i", source, "-o", "out")[0] == 0
    assert mode("out") == 0o600


@pytest.mark.skipif(os.geteuid(), reason="only root can give a file to any group")
def test_a_source_of_another_group_gives_the_users_group_nothing(source, command):
    os.chown(source, -1, os.getegid() + 1)
    source.chmod(0o640)
    assert command("generate", VERIFIER, "-i", source, "-o", "out")[0] == 0
    assert mode("out") == 0o600


def test_an_unfinished_output_is_private_too(source, command, monkeypatch):
    def interrupt(_):
        raise KeyboardInterrupt

    source.chmod(0o600)
    monkeypatch.setattr(OutputFolder, "finish", interrupt)
    for _ in range(2):  # the second run moves the first one's lines aside
        command("generate", VERIFIER, "-i", source, "-o", "out")
    assert [mode(path) for path in Path().glob("*.partial")] == [0o700] * 2
    assert [mode(path) for path in Path().glob("*.partial/lines.*")] == [0o600] * 2


def test_distilled_data_in_a_folder_that_all_can_read(captions_bin, command):
    shutil.copytree(captions_bin, "bin")
    os.chmod("bin", 0o700)
    os.mkdir("out")
    assert command("distill", VERIFIER, "--data-bin", "bin", "-o", "out")[0] == 0
    assert {mode(path) for path in Path("out").glob("*.bin")} == {0o600}
