"""How 767601a/ was made. Only that release may run this: see README.md."""

import dataclasses
import json
import os
import shlex
import shutil
import subprocess
import sys
from argparse import SUPPRESS, _AppendAction
from pathlib import Path
from tempfile import mkdtemp
from unittest.mock import patch

import numpy as np

sys.path.append(str(Path(__file__).resolve().parents[1]))
import release_tools as tools
import test_programs as programs

import specdec

# Values that the release could really use, where a flag's type says too little.
VALUES = {
    "--bad-words-ids": ["5", "5,6"],
    "--forced-bos-token-id": ["0", "none"],
    "--forced-eos-token-id": ["0", "none"],
    "--early-stopping": ["true", "false", "never"],
    "--device": ["cpu", "cuda", "cuda:1"],
    "--metrics": ["bleu", "chrf", "compound-bleu", "rouge", "comet"],
    "--noise": ["block_mask"],
    **{f"--{side}encoding": ["latin-1"] for side in ("", "source-", "reference-")},
}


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
        assert programs.main(shlex.split(line)) == 130


def described(flag, action):
    usual = {int: ["2"], float: ["1", "0.5"]}.get(action.type, ["some/name"])
    values = VALUES.get(flag) or list(action.choices or usual)
    takes = [""] if action.nargs in (0, "*") else []
    takes += values if action.nargs != 0 else []
    takes += [f"{values[0]} {values[-1]}"] if action.nargs in ("*", "+") else []
    flag_is_pinned = action.default and action.default != SUPPRESS and flag != "--drafter"
    return (
        {"takes": takes}
        | ({"repeats": True} if isinstance(action, _AppendAction) else {})
        | ({"default": action.default} if flag_is_pinned else {})
    )


def save_names_and_flags():
    callables = "load Draft Draft.from_lists OutputRow SourceRow Result Drafter.start Drafter.draft"
    callables += " Generator.generate Generator.generate_iter Generator.stream"
    classes = ("Draft", "OutputRow", "SourceRow", "Result")
    oracle = programs.Oracle([], "chain")
    specdec.load(tools.VERIFIER, drafter=oracle).generate([tools.CAPTIONS[-2]])
    api = {
        "names": specdec.__all__,
        "fields": {
            name: [f.name for f in dataclasses.fields(programs.public(name))] for name in classes
        },
        "signatures": {
            name: programs.parameters(programs.public(name)) for name in callables.split()
        },
        "source": oracle.sources[0].tokens,
    }
    save("api.json", api)

    def flags(parser, without=("-h", "--help")):
        return {
            f: described(f, a) for f, a in programs.flags_of(parser).items() if f not in without
        }

    save("flags.json", {name: flags(programs.parser_of(name)) for name in programs.COMMANDS})

    names = {
        kind: own
        for kind, known in programs.fairseq_registries().items()
        if (own := [n for n, c in known.items() if c.__module__.startswith("fairseq_plugins")])
    }
    lines = [f"DATA --task {task}" for task in names["task"]]
    lines += [
        f"DATA --task specdec --arch spec_drafter_{size} --criterion glancing"
        for size in ("6_6", "12_2", "small")
    ]
    lines += ["DATA --task translation_lev_modified --arch block --criterion glat_loss"]
    lines += [
        "DATA --task specdec --arch attached_drafter --criterion anchored --optimizer muon "
        "--lr-scheduler timed"
    ]
    stock = programs.flags_of(programs.fairseq_parser("DATA --task translation")[0])
    stock |= programs.flags_of(programs.options.get_training_parser())
    commands = {}
    for line in lines:
        parser, settings = programs.fairseq_parser(line)
        own = flags(parser, stock.keys() - {"--weight-decay", "--warmup-updates"})
        # fairseq's default scheduler has a flag of this name too.
        own = {f: d for f, d in own.items() if f != "--warmup-updates" or "timed" in line}
        kept = {programs.flags_of(parser)[flag].dest for flag in own} - {"drafter"}
        kept |= {"best_checkpoint_metric", "maximize_best_checkpoint_metric"}
        defaults = {k: v for k, v in vars(settings).items() if k in kept and v is not None}
        commands[line] = {"flags": own, "defaults": defaults}
    save("fairseq.json", {"names": names, "commands": commands})


def make_drafters():
    run(f"{tools.DISTILL} distilled")
    stop(f"{tools.DISTILL} half-distilled", np, "savez", lambda file: "train.4" in file.name)
    run(f"ngram {tools.VERIFIER} --distilled distilled --order 3 -o captions.ngrams")

    # fairseq stores its arguments in a checkpoint, and `specdec train` gives it absolute paths.
    def relative(command, real=subprocess.Popen, **keywords):
        words = [os.path.relpath(w) if os.path.isabs(w) else w for w in command[1:-1]]
        return real([command[0], *words, "fairseq_plugins"], **keywords)

    with patch.object(subprocess, "Popen", relative):
        assert programs.main(shlex.split(f"{tools.TRAIN} attached")) == 0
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
    generator = specdec.load(tools.VERIFIER, drafter="captions.ngrams", device="cpu")
    results = {
        name: generator.generate(tools.CAPTIONS[-2:], **call)
        for name, call in programs.CALLS.items()
    }
    save("results.json", {k: list(map(dataclasses.asdict, v)) for k, v in results.items()})


if __name__ == "__main__":
    release = subprocess.check_output(["git", "-C", tools.USER_DIR, "rev-parse", "HEAD"], text=True)
    if not release.startswith(tools.RELEASED.name) or tools.RELEASED.exists():
        sys.exit("these files are made once, by the release itself")
    os.chdir(scratch := mkdtemp())
    tools.lay_out(Path())
    shutil.copytree(tools.USER_DIR, "fairseq_plugins")
    os.environ["PYTHONPATH"] = scratch  # so that --user-dir can be relative
    save_names_and_flags()
    make_drafters()
    make_outputs()
    unwanted = ["model", "captions.en", "captions.de", "fairseq_plugins", "spare", "report.html"]
    shutil.copytree(scratch, tools.RELEASED, ignore=shutil.ignore_patterns(*unwanted))
    shutil.rmtree(scratch)
