import gzip
import os
import stat

import pytest

from specdec.errors import SpecDecError
from specdec.io.writing import LineWriter, on_one_line


def write(path, *lines, then=lambda: None):
    with LineWriter(str(path)) as writer:
        for line in lines:
            writer.write(line)
        then()


def interrupt():
    raise KeyboardInterrupt


def test_every_kind_of_line_break_becomes_a_space():
    breaks = [chr(code) for code in range(0x3000) if len(f"a{chr(code)}b".splitlines()) > 1]
    assert {on_one_line(f"a{each}b") for each in [*breaks, "\r\n"]} == {"a b"}


def test_a_file_appears_only_when_complete(tmp_path):
    path = tmp_path / "out"
    seen = []
    write(path, "Grüße", "", then=lambda: seen.append(path.exists()))
    assert seen == [False]
    assert path.read_bytes() == "Grüße\n\n".encode()
    assert list(tmp_path.iterdir()) == [path]


def test_an_interruption_loses_neither_the_old_file_nor_the_work(tmp_path, caplog):
    path = tmp_path / "out"
    path.write_text("old\n")
    with pytest.raises(KeyboardInterrupt):
        write(path, "new", then=interrupt)
    [partial] = tmp_path.glob("out.*.partial")
    assert (path.read_text(), partial.read_text()) == ("old\n", "new\n")
    assert partial.name in caplog.text


def test_an_early_failure_leaves_nothing(tmp_path):
    with pytest.raises(KeyboardInterrupt):
        write(tmp_path / "out.gz", then=interrupt)
    assert not list(tmp_path.iterdir())


def test_gzip(tmp_path):
    write(tmp_path / "out.gz", "a", "b")
    assert gzip.decompress((tmp_path / "out.gz").read_bytes()) == b"a\nb\n"


def test_a_symlink_is_written_through_and_the_mode_is_kept(tmp_path):
    target, link = tmp_path / "target", tmp_path / "link"
    target.touch(mode=0o600)
    link.symlink_to(target)
    write(link, "a")
    assert link.is_symlink()
    assert (target.read_text(), stat.S_IMODE(target.stat().st_mode)) == ("a\n", 0o600)


def test_a_fifo_gets_each_line_at_once_and_stays_a_fifo(tmp_path):
    os.mkfifo(path := tmp_path / "fifo")
    source, seen = os.open(path, os.O_RDONLY | os.O_NONBLOCK), []
    write(path, "a", then=lambda: seen.append(os.read(source, 9)))
    os.close(source)
    assert seen == [b"a\n"]
    assert path.is_fifo()


def test_dev_null_stays_a_device():
    write(os.devnull, "a")
    assert stat.S_ISCHR(os.stat(os.devnull).st_mode)


def test_an_open_stream_that_is_a_file_is_appended_to(tmp_path):
    (path := tmp_path / "log").write_text("old\n")
    with path.open("a") as stream:
        write(f"/dev/fd/{stream.fileno()}", "new")
    assert path.read_text() == "old\nnew\n"


@pytest.mark.parametrize("name", ["", "no/such/folder", "new-folder/"])
def test_an_unwritable_path_fails_on_opening(name, tmp_path):
    with pytest.raises(SpecDecError, match="cannot write"):
        LineWriter(f"{tmp_path}/{name}")


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_a_full_device():
    with pytest.raises(SpecDecError, match="No space left"):
        write("/dev/full", "a")
