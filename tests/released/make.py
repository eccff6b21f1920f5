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


def stop_generating(line, output):
    """Leaves OUTPUT.partial/ as a kill does, beside the output of the finished run."""
    stop(line, Path, "replace", lambda path, _: path.suffix == ".unfinished")
    lines = Path(f"{output}.partial/lines.1.unfinished")
    os.truncate(lines, lines.read_bytes().index(b"\n", lines.stat().st_size // 3) + 9)
    shutil.copytree(lines.parent, f"spare/{output}")
    run(line)
    os.rename(f"spare/{output}", lines.parent)


def train_attached():
    # fairseq stores its arguments in a checkpoint, and `specdec train` gives it absolute paths.
    def relative(command, real=subprocess.Popen, **keywords):
        words = [os.path.relpath(w) if os.path.isabs(w) else w for w in command[1:-1]]
        return real([command[0], *words, "fairseq_plugins"], **keywords)

    with patch.object(subprocess, "Popen", relative):
        assert main(shlex.split(f"{tools.TRAIN} attached")) == 0


def keep_a_stopped_run():
    """What a kill after update 200 leaves, without the log and that checkpoint's copies."""
    os.renames("attached/work", "stopped/work")
    [saved] = Path("stopped/work/checkpoints").rename("spare").glob("checkpoint_*_200.pt")
    os.renames(saved, tools.ATTACHED_CHECKPOINT)
    os.remove("stopped/work/train0.log")


def fairseq_train(flags, folder):
    flags += " --user-dir fairseq_plugins --optimizer adam --max-tokens 1024 --num-workers 0 --cpu"
    train = [Path(sys.executable).with_name("fairseq-train"), "distilled", *flags.split()]
    subprocess.run([*train, "--save-dir", folder], check=True, capture_output=True)


def save_drafts(drafters):
    outputs = {name: tools.rows(run(tools.drafted(name))) for name in drafters}
    save("passes.json", {name: sum(row["passes"] for row in outputs[name]) for name in drafters})
    save("guesses.json", {name: tools.guesses(name) for name in drafters})


def make_767601a():
    run(f"{tools.DISTILL} distilled")
    stop(f"{tools.DISTILL} half-distilled", np, "savez", lambda file: "train.4" in file.name)
    run(f"ngram {tools.VERIFIER} --distilled distilled --order 3 -o captions.ngrams")

    train_attached()
    keep_a_stopped_run()

    for arch in ("spec_drafter_6_6", "spec_drafter_small"):
        fairseq_train(f"{tools.SMALL_INDEPENDENT} --arch {arch} --max-update 2000", f"spare/{arch}")
    os.rename("spare/spec_drafter_6_6/checkpoint_last.pt", "independent.pt")
    run("average spare/spec_drafter_small/checkpoint_last.pt -o averaged.pt --dtype float16")
    save_drafts(tools.DRAFTERS)

    marks = {}
    for name in tools.STOPPED_RUNS:
        stop_generating(tools.resuming(name), output := f"{name}.out")
        own = {a: os.getxattr(output, a).decode() for a in os.listxattr(output) if "specdec" in a}
        marks[name] = {"time": os.stat(output).st_mtime_ns, "attributes": own}
    save("marks.json", marks)
    for name, line in tools.REPORTS.items():
        Path(name).write_bytes(run(line))


def make_b272426():
    train_attached()
    keep_a_stopped_run()
    run(f"{tools.DISTILL} distilled")
    fairseq_train(f"{tools.BLOCKWISE} --max-update 400", "spare/blockwise")
    os.rename("spare/blockwise/checkpoint_last.pt", "blockwise.pt")
    shutil.rmtree("distilled")
    # In float32, as int8 drafts turn more near-ties from one CPU to another.
    with patch.dict(os.environ, SPECDEC_NATIVE="0"):
        save_drafts(tools.LATER_DRAFTERS)

    Path("long.en").write_text(tools.LONG_TEXT)
    for name, line in tools.CUT_RUNS.items():
        stop_generating(line, f"{name}.out")
    Path("short.en").write_text(f"{tools.CAPTIONS[0]}\n\n{tools.CAPTIONS[1]}\n")
    run(f"{tools.TRANSLATE} report.json")


if __name__ == "__main__":
    [release] = sys.argv[1:]
    make = {"767601a": make_767601a, "b272426": make_b272426}[release]
    if Path(tools.USER_DIR).is_relative_to(tools.ROOT) or (tools.RELEASES / release).exists():
        sys.exit("these files are made once, by the release itself")
    os.chdir(scratch := mkdtemp())
    tools.lay_out(Path())
    shutil.copytree(tools.USER_DIR, "fairseq_plugins")
    # With the scratch folder on the path, --user-dir can be relative.
    os.environ["PYTHONPATH"] = os.pathsep.join([scratch, os.path.dirname(tools.USER_DIR)])
    make()
    unwanted = ["model", "captions.en", "captions.de", "fairseq_plugins", "spare", "report.html"]
    shutil.copytree(scratch, tools.RELEASES / release, ignore=shutil.ignore_patterns(*unwanted))
    shutil.rmtree(scratch)
