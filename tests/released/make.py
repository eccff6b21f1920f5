"""`make.py RELEASE` made each folder here, with that release installed: see README.md."""

import json
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from tempfile import mkdtemp
from unittest.mock import patch

import numpy as np

sys.path.append(str(Path(__file__).resolve().parents[1]))
import release_tools as tools

from specdec.cli.main import main


def save(name, value):
    """Short entries stay on one line."""

    def lines(value, depth):
        if not isinstance(value, dict) or not value or len(json.dumps(value)) < 160 or depth > 3:
            return json.dumps(value, ensure_ascii=False)
        rows = (f"{' ' * depth}{json.dumps(k)}: {lines(v, depth + 1)}" for k, v in value.items())
        return "{\n" + ",\n".join(rows) + f"\n{' ' * (depth - 1)}}}"

    Path(name).write_text(lines(value, 1) + "\n", "utf-8")


def run(line):
    return subprocess.check_output([sys.executable, "-m", "specdec", *shlex.split(line)])


def stop(line, owner, name, when):
    """Runs a command, with a Ctrl-C at the first call of a function that `when` picks."""
    real = getattr(owner, name)

    def interrupted(*arguments, **keywords):
        if when(*arguments):
            raise KeyboardInterrupt
        return real(*arguments, **keywords)

    with patch.object(owner, name, interrupted):
        assert main(shlex.split(line)) == 130


def make_drafters():
    run(f"{tools.DISTILL} distilled")
    stop(f"{tools.DISTILL} half-distilled", np, "savez", lambda file: "train.4" in file.name)
    run(f"ngram {tools.VERIFIER} --distilled distilled --order 3 -o captions.ngrams")

    # fairseq stores its arguments in a checkpoint, and `specdec train` gives it absolute paths.
    def relative(command, real=subprocess.Popen, **keywords):
        words = [os.path.relpath(w) if os.path.isabs(w) else w for w in command[1:-1]]
        return real([command[0], *words, "fairseq_plugins"], **keywords)

    with patch.object(subprocess, "Popen", relative):
        assert main(shlex.split(f"{tools.TRAIN} attached")) == 0
    # What a kill after update 200 leaves, without the log and the other copies of that checkpoint.
    os.renames("attached/work", "stopped/work")
    [saved] = Path("stopped/work/checkpoints").rename("spare").glob("checkpoint_*_200.pt")
    os.renames(saved, tools.ATTACHED_CHECKPOINT)
    os.remove("stopped/work/train0.log")

    for arch in ("spec_drafter_6_6", "spec_drafter_small"):
        flags = (
            f"{tools.SMALL_INDEPENDENT} --arch {arch} --user-dir fairseq_plugins --max-update 2000"
        )
        flags += (
            f" --optimizer adam --max-tokens 1024 --num-workers 0 --cpu --save-dir spare/{arch}"
        )
        train = [Path(sys.executable).with_name("fairseq-train"), "distilled", *flags.split()]
        subprocess.run(train, check=True, capture_output=True)
    os.rename("spare/spec_drafter_6_6/checkpoint_last.pt", "independent.pt")
    run("average spare/spec_drafter_small/checkpoint_last.pt -o averaged.pt --dtype float16")
    passes = {
        name: [row["passes"] for row in tools.rows(run(tools.drafted(name)))]
        for name in tools.DRAFTERS
    }
    save("passes.json", {name: sum(each) for name, each in passes.items()})
    save("guesses.json", {name: tools.guesses(name) for name in tools.DRAFTERS})


def make_outputs():
    marks = {}
    for name in tools.STOPPED_RUNS:
        stop(tools.resuming(name), Path, "replace", lambda path, _: path.suffix == ".unfinished")
        # As a kill leaves it: cut short in the middle of a line.
        lines = Path(f"{name}.out.partial/lines.1.unfinished")
        os.truncate(lines, lines.read_bytes().index(b"\n", lines.stat().st_size // 3) + 9)
        shutil.copytree(lines.parent, f"spare/{name}")
        run(tools.resuming(name))
        os.rename(f"spare/{name}", lines.parent)
        output = f"{name}.out"
        own = {a: os.getxattr(output, a).decode() for a in os.listxattr(output) if "specdec" in a}
        marks[name] = {"time": os.stat(output).st_mtime_ns, "attributes": own}
    save("marks.json", marks)

    for name, line in tools.REPORTS.items():
        Path(name).write_bytes(run(line))


if __name__ == "__main__":
    release = subprocess.check_output(["git", "-C", tools.USER_DIR, "rev-parse", "HEAD"], text=True)
    if not release.startswith(tools.RELEASED.name) or tools.RELEASED.exists():
        sys.exit("these files are made once, by the release itself")
    os.chdir(scratch := mkdtemp())
    tools.lay_out(Path())
    shutil.copytree(tools.USER_DIR, "fairseq_plugins")
    os.environ["PYTHONPATH"] = scratch  # so that --user-dir can be relative
    make_drafters()
    make_outputs()
    unwanted = ["model", "captions.en", "captions.de", "fairseq_plugins", "spare", "report.html"]
    shutil.copytree(scratch, tools.RELEASED, ignore=shutil.ignore_patterns(*unwanted))
    shutil.rmtree(scratch)
