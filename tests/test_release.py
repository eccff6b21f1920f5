"""Programs written for release 767601a keep working, and what it stored still opens.

Only the public surface is used here, so that moving a module can never call for an edit.
"""

import dataclasses
import gzip
import inspect
import json
import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from argparse import ArgumentParser
from functools import cache
from pathlib import Path
from unittest.mock import patch

import fairseq_tools
import pytest
import torch
from fairseq import models, options, registry, tasks

import fairseq_plugins
import specdec
from specdec.cli.main import main

ROOT = Path(__file__).resolve().parents[1]
RELEASED, RECIPES = ROOT / "tests" / "released" / "767601a", ROOT / "scripts" / "recipes"
CAPTIONS = (ROOT / "data" / "captions.en").read_text("utf-8").splitlines()
USER_DIR = fairseq_plugins.__path__[0]

# The release ran the commands below, in a folder that `lay_out` had filled.
VERIFIER = "model/verifier.pt"
ON_CAPTIONS = f"{VERIFIER} -i captions.en --device cpu"
STOPPED_RUNS = {
    "greedy": "",
    "sampled": "--sample --seed 7 --num-samples 2 --drafter captions.ngrams --block-size 3",
    "own-seed": "--sample --top-k 5 --drafter attached --format jsonl",
    "unnamed-drafter": "--sample --seed 7",
    "relaxed": "--beta 3 --tau 2 --drafter independent.pt --block-size 4",
    "beams": "--beam 3 --nbest 2 --no-repeat-ngram-size 2 --bad-words-ids 8,16 --max-new-tokens 9",
}
DISTILL = f"distill {ON_CAPTIONS} --keep-states --part-size 4 -o"
SMALL_ATTACHED = """--decoder-embed-dim 16 --decoder-layers 1 --decoder-attention-heads 2 --lr 0.02
    --warmup-updates 2 --max-sentences 4 --max-update 202 --save-interval-updates 200
    --plasma-path plasma"""
TRAIN = f"train {ON_CAPTIONS} --keep-work --fairseq-args='{SMALL_ATTACHED}' -o"
SMALL_INDEPENDENT = """--task specdec --criterion glancing --block-size 4 --encoder-layers 1
    --decoder-layers 1 --encoder-embed-dim 4 --encoder-ffn-embed-dim 32 --encoder-attention-heads 1
    --max-source-positions 40 --max-target-positions 40 --dropout 0 --label-smoothing 0
    --prefixes 4 --lr 0.02 --save-interval 999 --validate-interval 999 --no-epoch-checkpoints
    --plasma-path plasma"""
ATTACHED_CHECKPOINT = "stopped/work/checkpoints/checkpoint_last.pt"
ATTACHED = f"""{SMALL_ATTACHED} --task specdec --verifier {VERIFIER} --arch attached_drafter
    --criterion anchored --optimizer muon --lr-scheduler timed --save-interval 999
    --validate-interval 999 --no-epoch-checkpoints"""
DRAFTERS = ["attached", ATTACHED_CHECKPOINT, "independent.pt", "averaged.pt", "captions.ngrams"]
SCORE = "score -i greedy.out -r captions.de --format json"
REPORTS = {
    "bench.json": f"""bench {ON_CAPTIONS} -r captions.de --limit 2 --drafter captions.ngrams
        --block-size 3 --peers --threads 1 --sweep 2 --report report.html --json -""",
    "score.json": f"{SCORE} --metrics bleu chrf compound-bleu rouge",
    "comparison.json": f"{SCORE} --baseline relaxed.out --resamples 50 --seed 1",
}
# Each is the keywords of `generate`, and the flags of the same names.
CALLS = {
    "input": {"prefix": "Today ", "max_source_tokens": 9, "target_prefix": "Heute"},
    "batches": {"batch_size": 1, "batch_tokens": 64},
    "beams": {"beam": 3, "nbest": 2, "length_penalty": 3.0, "early_stopping": "never"},
    "relaxed": {"block_size": 3, "beta": 50, "tau": 6.0},
    "sampling": {"sample": True, "seed": 3, "block_size": 3, "temperature": 1.5, "top_k": 9},
    "nucleus": {"sample": True, "seed": 3, "block_size": 3, "top_p": 0.95, "num_samples": 2},
    "lenience": {"sample": True, "seed": 3, "block_size": 3, "lenience": 0.01},
    "lengths": {"min_new_tokens": 14, "max_new_tokens": 14, "forced_eos_token_id": "none"},
    "repeats": {"no_repeat_ngram_size": 1},
    "penalty": {"repetition_penalty": 1.5},
    "forced": {"forced_bos_token_id": 23, "forced_eos_token_id": 4, "max_new_tokens": 6},
    "bans": {"bad_words_ids": [[57, 116]], "suppress_tokens": [4], "begin_suppress_tokens": [8]},
}
COMMANDS = {
    "generate": "MODEL",
    "tune": "MODEL",
    "train": "MODEL -o DIR",
    "distill": "MODEL -o DIR",
    "ngram": "MODEL -o FILE",
    "average": "ONE TWO -o FILE",
    "score": "",
    "setup": "comet",
    "bench": "MODEL",
    "compare.py": "MODEL SOURCE REFERENCE --system none",
}
STAGES = ["prepare", "verifier", "distill", "drafter", "tune", "decode", "score"]


def lay_out(folder):
    (folder / "model").symlink_to(ROOT / "checkpoints" / "multi30k.en-de")
    for name in ("captions.en", "captions.de"):
        shutil.copy(ROOT / "data" / name, folder)


@pytest.fixture
def stored(tmp_path, monkeypatch):
    """The test runs in a copy of what the release wrote."""
    shutil.copytree(RELEASED, tmp_path, dirs_exist_ok=True)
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


@cache
def released(name):
    return json.loads((RELEASED / name).read_text("utf-8"))


def rows(text):
    return [json.loads(line) for line in text.splitlines()]


def assert_keeps(new, old, varying=None, path=""):
    """`new` may have more keys. Where the path matches `varying`, only the type must stay."""
    if isinstance(old, dict):
        assert old.keys() <= new.keys(), f"{path} has lost {old.keys() - new.keys()}"
        for key in old:
            assert_keeps(new[key], old[key], varying, f"{path}/{key}")
    elif isinstance(old, list):
        assert len(new) == len(old), path
        for index, pair in enumerate(zip(new, old, strict=True)):
            assert_keeps(*pair, varying, f"{path}/{index}")
    elif varying and re.search(varying, path):
        assert type(new) is type(old), path
    else:
        # Another CPU rounds in another way.
        assert new == (pytest.approx(old, abs=1e-3) if isinstance(old, float) else old), path


def assert_same_results(new, old):
    assert_keeps(new, old, varying="passes")


# The Python API.


def public(name):
    owner, _, method = name.partition(".")
    return getattr(getattr(specdec, owner), method) if method else getattr(specdec, owner)


def parameters(function):
    return {
        name: {"kind": each.kind.name}
        | ({} if each.default is each.empty else {"default": each.default})
        for name, each in inspect.signature(function).parameters.items()
    }


def test_the_names_stay():
    assert set(released("api.json")["names"]) <= set(specdec.__all__)
    for name, fields in released("api.json")["fields"].items():
        assert set(fields) <= {field.name for field in dataclasses.fields(public(name))}


def test_the_signatures_take_what_they_took():
    for function, old in released("api.json")["signatures"].items():
        new = parameters(public(function))
        for place, (name, was) in enumerate(old.items()):
            where = f"{name} of {function}"
            # The keywords in `**options` are tried one by one below.
            if was["kind"] == "VAR_KEYWORD":
                continue
            assert name in new, where
            assert new[name]["kind"] in (was["kind"], "POSITIONAL_OR_KEYWORD"), where
            if was["kind"] == "POSITIONAL_OR_KEYWORD":
                assert list(new).index(name) == place, where
            if "default" in was:
                assert "default" in new[name], where
                assert name == "drafter" or new[name]["default"] == was["default"], where
        for name in new.keys() - old.keys():
            is_optional = "default" in new[name] or new[name]["kind"].startswith("VAR_")
            assert is_optional, f"{function} now needs {name}"


@pytest.fixture(scope="module")
def generator():
    drafter = RELEASED / "captions.ngrams"
    return specdec.load(fairseq_tools.VERIFIER, drafter=drafter, device="cpu")


def as_flags(keywords):
    words = []
    for name, value in keywords.items():
        words.append("--" + name.replace("_", "-"))
        if isinstance(value, list):
            words += [str(each).strip("[]").replace(" ", "") for each in value]
        elif value is not True:
            words.append(str(value))
    return shlex.join(words)


@pytest.mark.parametrize("name", CALLS)
def test_keywords_and_flags_mean_what_they_meant(name, generator, run):
    old = released("results.json")[name]
    results = generator.generate(CAPTIONS[-2:], **CALLS[name])
    assert_same_results([dataclasses.asdict(result) for result in results], old)

    Path("two.en").write_text("\n".join(CAPTIONS[-2:]))
    flags = f"--drafter captions.ngrams --device cpu --format jsonl {as_flags(CALLS[name])}"
    assert_same_results(rows(run(f"generate {VERIFIER} -i two.en {flags}")), old)


def test_the_other_ways_to_call(generator):
    old = released("results.json")["batches"]
    results = generator.generate_iter(iter(CAPTIONS[-2:]), batch_size=1)
    first = next(results)
    assert isinstance(generator, specdec.Generator)
    assert isinstance(first, specdec.Result)
    assert [first.text, *(result.text for result in results)] == [row["text"] for row in old]
    assert first == dataclasses.replace(first, passes=first.passes + 1)

    pieces = generator.stream(CAPTIONS[-1], block_size=3)
    assert "".join(pieces) == old[-1]["text"]
    pieces.close()
    with pytest.raises(specdec.SpecDecError):
        generator.generate(CAPTIONS, block_size=0)


class Oracle:
    """A user's drafter that knows the output, and notes all that it is shown."""

    def __init__(self, output, shape):
        self.output, self.shape, self.sources, self.rows = output, shape, [], []

    def start(self, state, rows):
        assert state is None
        self.sources += rows
        return "the state"

    def draft(self, state, rows):
        assert state == "the state"
        [row] = rows
        self.rows.append(row)
        guess = self.output[len(row.tokens) - 1 :][: min(row.limit, 2)]
        if self.shape == "tree" and guess:
            # A wrong token comes first, so it is only as a tree that any can be kept.
            tokens, parents = [[100, *guess]], [[-1, -1, 1][: len(guess) + 1]]
            return specdec.Draft(*map(torch.tensor, (tokens, [len(guess) + 1], parents)))
        if self.shape == "drawn":
            distributions = []
            for place, token in enumerate(guess):
                scores = torch.full([4936], -1e9).index_fill(0, torch.tensor(token), 0)
                drawn, distribution = row.sampler.sample(scores, row.tokens + guess[:place])
                assert (drawn, distribution[token]) == (token, 1)
                distributions.append(distribution)
            return specdec.Draft.from_lists([guess], probabilities=[distributions])
        return specdec.Draft.from_lists([guess], [[1.0] * len(guess)], device="cpu")


@pytest.mark.parametrize("shape", ["chain", "tree", "drawn"])
def test_a_users_own_drafter(shape):
    output = released("results.json")["batches"][0]["token_ids"]
    oracle = Oracle(output, shape)
    assert isinstance(oracle, specdec.Drafter)
    keywords = {"forced_bos_token_id": output[0], "bad_words_ids": [[50, 51]], "block_size": 3}
    keywords |= {"sample": True, "top_k": 1, "seed": 1} if shape == "drawn" else {}
    generator = specdec.load(fairseq_tools.VERIFIER, drafter=oracle, device="cpu")
    [result] = generator.generate([CAPTIONS[-2]], **keywords)
    assert (result.token_ids, result.passes) == (output, 4)

    [source], (first, second, *_) = oracle.sources, oracle.rows
    assert isinstance(source, specdec.SourceRow)
    assert source.tokens == released("api.json")["source"]
    assert source.states.shape == (len(source.tokens), 128)
    assert isinstance(first, specdec.OutputRow)
    assert (first.slot, first.tokens, second.tokens) == (source.slot, [2], [2, *output[:3]])
    assert (first.states.shape, second.states.shape) == ((0, 128), (3, 128))
    assert (first.limit, first.min_confidence) == (3, 0)
    assert (first.sampler is None) == (shape != "drawn")
    assert (first.rules.forced([2]), first.rules.forced([2, 8])) == (output[0], None)
    assert set(first.rules.banned([2, 8, 50])) - set(first.rules.banned([2, 8, 60])) == {51}


# The commands and their flags.


class Intercepted(BaseException):
    pass


def compare(*arguments):
    with patch.object(sys, "argv", ["compare.py", *arguments]):
        runpy.run_path(str(RECIPES / "compare.py"), run_name="__main__")


def parser_of(name):
    """The parser that a command would use. The command does not run."""

    def intercept(parser, *_):
        raise Intercepted(parser)

    with patch.object(ArgumentParser, "parse_args", intercept), pytest.raises(Intercepted) as stop:
        compare() if name == "compare.py" else main([name])
    [parser] = stop.value.args
    commands = [each.choices for each in parser._actions if isinstance(each.choices, dict)]
    return commands[0][name] if commands else parser


def flags_of(parser):
    return {flag: action for action in parser._actions for flag in action.option_strings}


def assert_takes(parser, needed, old_flags):
    def parsed(flag, *words):
        refusal = AssertionError(f"{shlex.join([*needed, *words])} is refused")
        with patch.object(parser, "error", side_effect=refusal):
            return getattr(parser.parse_args([*needed, *words]), flags[flag].dest, None)

    flags = flags_of(parser)
    assert not old_flags.keys() - flags.keys()
    for flag, old in old_flags.items():
        for values in old["takes"]:
            once = parsed(flag, flag, *values.split())
        if old.get("repeats"):
            assert len(parsed(flag, *[flag, *values.split()] * 2)) > len(once), flag
        if "default" in old:
            assert str(parsed(flag)) == str(old["default"]), flag


@pytest.mark.parametrize("name", COMMANDS)
def test_a_command_takes_the_flags_that_it_took(name):
    assert_takes(parser_of(name), COMMANDS[name].split(), released("flags.json")[name])


def test_version_help_and_a_mistake(command, capfd):
    for flag, start in {"--version": "specdec ", "--help": "usage: specdec"}.items():
        with pytest.raises(SystemExit) as stop:
            main([flag])
        assert stop.value.code == 0
        assert capfd.readouterr().out.startswith(start)
    assert command("generate")[0] == 2


# The fairseq plugin.


def fairseq_registries():
    own = {"task": tasks.TASK_REGISTRY, "model": models.MODEL_REGISTRY}
    own["arch"] = models.ARCH_MODEL_REGISTRY
    return own | {kind: each["registry"] for kind, each in registry.REGISTRIES.items()}


def fairseq_parser(line):
    """The parser once fairseq has added the flags of what `line` names, and what it parsed."""
    with patch.object(sys, "argv", ["fairseq"]):
        trains = "--arch" in line
        parser = options.get_training_parser() if trains else options.get_generation_parser()
    return parser, options.parse_args_and_arch(parser, line.split())


def test_the_plugins_names_stay():
    for kind, names in released("fairseq.json")["names"].items():
        assert set(names) <= fairseq_registries()[kind].keys()


def test_the_plugin_takes_the_flags_that_it_took():
    for line, old in released("fairseq.json")["commands"].items():
        parser, settings = fairseq_parser(line)
        assert_takes(parser, line.split(), old["flags"])
        assert_keeps(vars(settings), old["defaults"], path=line)


# The recipes.


def recipe(line, **settings):
    path = os.pathsep.join(["stubs", str(Path(sys.executable).parent), os.environ["PATH"]])
    name, *arguments = line.split()
    done = subprocess.run(
        [RECIPES / name, *arguments],
        capture_output=True,
        text=True,
        env=os.environ | {"PATH": path, **settings},
        timeout=60,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout + done.stderr


@pytest.mark.parametrize(
    "start",
    [
        "multi30k.sh",
        "wmt.sh en-de",
        "wmt.sh de-en",
        "wmt.sh en-ro",
        "wmt.sh ro-en",
        "cnndm.sh bart",
    ],
)
def test_a_recipe_takes_its_flags_and_knows_its_stages(start, tmp_path, monkeypatch):
    """Stages that are marked as done are skipped, so only the reading of the flags is left."""
    monkeypatch.chdir(tmp_path)
    names = [f"bart/{name}" for name in ("model.pt", "dict.txt", "encoder.json", "vocab.bpe")]
    names += [f"{work}/done/{stage}" for work in ("raw", "own") for stage in STAGES]
    for path in map(Path, [*names, "verifier.pt"]):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    assert re.search(r"\b.*\b".join(STAGES), recipe(f"{start} --help"), re.DOTALL)
    assert "== " not in recipe(f"{start} --work own --data-bin . --verifier verifier.pt")
    for stage in STAGES:
        assert "== " not in recipe(f"{start} --work raw --corpus . --smoke --until {stage}")

    # With data of one's own, this stage has nothing to do but to mark itself.
    recipe(f"{start} --work new --data-bin . --until prepare")
    assert os.listdir("new/done") == ["prepare"]


@pytest.mark.parametrize("name", ["t5-small.en-de", "t5-base.en-de", "bart-large-cnn.summary"])
def test_the_news_recipe_takes_its_names(name, tmp_path, monkeypatch):
    """A stub stands in for `specdec`, which would train for an hour."""
    monkeypatch.chdir(tmp_path)
    for folder in ("stubs", "corpora/news", "corpora/wmt", "corpora/cnndm"):
        os.makedirs(folder)
    for text in ("news/wmt-parallel.en", "news/wmt-mono.en", "cnndm/train.source"):
        gzip.open(f"corpora/{text}.gz", "wb").close()
    Path("corpora/wmt/newstest2013.en").touch()
    Path("stubs/specdec").write_text('#!/bin/sh\necho "$@"\n')
    Path("stubs/specdec").chmod(0o755)
    last = recipe(f"news.sh {name} corpora work", HF_HUB_OFFLINE="1").splitlines()[-1]
    assert last.startswith("train ")
    assert f" work/{name} " in f"{last} "


@pytest.mark.usefixtures("stored")
def test_compare(capsys):
    systems = ["--system", "none", "--system", "independent.pt block_size=4"]
    compare(VERIFIER, "captions.en", "captions.de", "--every", "6", *systems)
    table = [line.split("|")[1:-1] for line in capsys.readouterr().out.splitlines() if "|" in line]
    row = {key.strip(): cell.strip() for key, cell in zip(table[0], table[-1], strict=True)}
    assert {"system", "BLEU", "seconds", "speed-up"} <= row.keys()
    assert row["= first"] == "2"
    assert float(row["tokens per pass"]) > 1


# What users stored.


def drafted(drafter):
    return f"generate {ON_CAPTIONS} --drafter {drafter} --block-size 4 --format jsonl"


def assert_drafts_as_well(passes, drafter):
    """The text would be right with any weights: only the passes show that they were read."""
    assert sum(passes) <= released("passes.json")[drafter] + 2  # for near-ties


@pytest.mark.parametrize("drafter", DRAFTERS)
def test_a_drafter_drafts_as_well_as_it_did(drafter, command, stored):
    code, out, err = command(*drafted(drafter).split())
    assert (code, "warning" in err) == (0, False), err
    assert [row["text"] for row in rows(out)] == Path("greedy.out").read_text("utf-8").splitlines()
    assert_drafts_as_well([row["passes"] for row in rows(out)], drafter)


def guesses(drafter):
    """When every draft is kept, the output of a text that it has not learnt is the drafter's."""
    generator = specdec.load(fairseq_tools.VERIFIER, drafter=drafter, device="cpu")
    texts = [" ".join(reversed(caption.split())) for caption in CAPTIONS]
    results = generator.generate(texts, block_size=4, beta=4000, tau=99, max_new_tokens=16)
    return [result.token_ids for result in results]


@pytest.mark.parametrize("drafter", DRAFTERS)
def test_a_drafter_guesses_what_it_guessed(drafter):
    """A lost tensor can leave the passes on learnt text as they were, but it shows here."""
    pairs = zip(guesses(RELEASED / drafter), released("guesses.json")[drafter], strict=True)
    assert sum(new != old for new, old in pairs) <= 2  # for near-ties


@pytest.mark.usefixtures("stored")
@pytest.mark.parametrize("drafter", ["attached", "independent.pt"])
def test_a_drafter_in_fairseq_generate(drafter):
    flags = ["--user-dir", USER_DIR, "--task", "specdec", "--drafter", drafter, "--block-size", 4]
    flags += ["--print-step", "--remove-bpe=sentencepiece"]
    results = fairseq_tools.generate("model", VERIFIER, *flags)
    assert [each.text for each in results] == Path("greedy.out").read_text("utf-8").splitlines()
    assert_drafts_as_well([each.passes for each in results], drafter)


def test_average_reads_a_checkpoint(run):
    run("average independent.pt -o again.pt")
    assert_drafts_as_well(
        [row["passes"] for row in rows(run(drafted("again.pt")))], "independent.pt"
    )


def updates(checkpoint):
    """fairseq adds an entry for each run that went on from the one before."""
    return [entry["num_updates"] for entry in checkpoint["optimizer_history"]]


def fairseq_train(line, folder):
    """The figures of its one validation."""
    data, *flags = line.split()
    [figures] = fairseq_tools.train(data, folder, "--user-dir", USER_DIR, *flags)
    return figures


def assert_went_on(new_file, old_file):
    new, old = torch.load(new_file), torch.load(old_file)
    assert updates(new) == [*updates(old), updates(old)[-1] + 2]
    # The optimizer's state goes by the order of the weights, and not by their names.
    assert [name for name in new["model"] if name in old["model"]] == list(old["model"])
    for index, state in old["last_optimizer_state"]["state"].items():
        [counter] = state.keys() & {"step", "steps"}
        assert new["last_optimizer_state"]["state"][index][counter] == state[counter] + 2
    learnt = [name for name in old["model"] if name.endswith("weight")]
    new_weights, old_weights = (
        torch.cat([each["model"][name].flatten() for name in learnt]) for each in (new, old)
    )
    assert 0 < (new_weights - old_weights).norm() < 0.1 * old_weights.norm()


@pytest.mark.usefixtures("stored")
def test_fairseq_train_goes_on_with_an_independent_drafter():
    flags = "--arch spec_drafter_6_6 --restore-file independent.pt --max-update 2002"
    fairseq_train(f"distilled {SMALL_INDEPENDENT} {flags}", "resumed")
    assert_went_on("resumed/checkpoint_last.pt", "independent.pt")


def test_specdec_train_goes_on(run):
    """It runs fairseq-train, so this is also how that resumes an attached drafter."""
    run(f"{TRAIN} stopped")
    assert_went_on(ATTACHED_CHECKPOINT, RELEASED / ATTACHED_CHECKPOINT)
    record = json.loads(Path("stopped/work/train.json").read_text())
    for decided in ("plan", "training_seconds"):  # these go by the clock, so new ones would differ
        assert_keeps(record[decided], released("stopped/work/train.json")[decided])
    passes = sum(row["passes"] for row in rows(run(drafted("stopped"))))
    assert passes < 1.2 * released("passes.json")["attached"]


def contents(folder, pattern):
    return {path.name: path.read_bytes() for path in Path(folder).glob(pattern)}


def test_finished_distilled_data_is_left_alone_and_is_read(run):
    # A new decoding would write this file again.
    Path("distilled/states/valid.0.bin").write_bytes(b"stored")
    run(f"{DISTILL} distilled")
    assert Path("distilled/states/valid.0.bin").read_bytes() == b"stored"

    run(f"ngram {VERIFIER} --distilled distilled --order 3 -o again.ngrams")
    passes = [row["passes"] for row in rows(run(drafted("again.ngrams")))]
    assert_drafts_as_well(passes, "captions.ngrams")


@pytest.mark.usefixtures("stored")
def test_stored_states_are_read_and_are_the_verifiers():
    shutil.copytree("distilled", "computed", ignore=shutil.ignore_patterns("states"))
    shutil.copytree("distilled", "zeroed")
    for path in Path("zeroed/states").iterdir():
        path.write_bytes(bytes(path.stat().st_size))
    flags = f"{ATTACHED} --max-update 3"
    read, computed, zeroed = (
        float(fairseq_train(f"{data} {flags}", f"on-{data}")["valid_loss"])
        for data in ("distilled", "computed", "zeroed")
    )
    # Stored states are rounded to 16 bits.
    assert 5 * abs(read - computed) < abs(read - zeroed)


def test_distill_goes_on(run):
    # The first part's states were stored, and would be written again if it were decoded again.
    kept = Path("half-distilled/states/train.0.bin")
    os.utime(kept, (1000, 1000))
    run(f"{DISTILL} half-distilled")
    assert kept.stat().st_mtime == 1000
    assert contents("half-distilled", "*.en*") == contents("distilled", "*.en*")
    sizes = [
        {name: len(states) for name, states in contents(folder, "states/*").items()}
        for folder in ("half-distilled", "distilled")
    ]
    assert sizes[0] == sizes[1]
    assert json.loads(Path("half-distilled/distill.json").read_text())["finished"]


def resuming(name):
    return f"generate {ON_CAPTIONS} -o {name}.out --resume {STOPPED_RUNS[name]}"


@pytest.mark.parametrize("name", STOPPED_RUNS)
def test_generate_goes_on(name, run):
    output, lines = Path(f"{name}.out"), Path(f"{name}.out.partial/lines.1.unfinished")
    whole = output.read_bytes()
    output.unlink()
    # No model writes this word, so it can only come from the stored lines.
    lines.write_bytes(lines.read_bytes().replace(b" ", b" STORED ", 1))
    run(resuming(name))
    assert b" STORED " in output.read_bytes()
    resumed = output.read_bytes().replace(b" STORED ", b" ", 1)
    if "jsonl" in STOPPED_RUNS[name]:
        assert_same_results(rows(resumed), rows(whole))
    else:
        assert resumed == whole
    assert not lines.parent.exists()


@pytest.mark.parametrize("name", ["greedy", "sampled"])
def test_a_finished_output_is_known_by_its_mark(name, run, command):
    """git keeps neither extended attributes nor times, so they are put back here."""
    output, mark = Path(f"{name}.out"), released("marks.json")[name]
    shutil.rmtree(f"{name}.out.partial")
    os.utime(output, ns=(mark["time"], mark["time"]))
    try:
        for attribute, value in mark["attributes"].items():
            os.setxattr(output, attribute, value.encode())
    except (AttributeError, OSError):
        pytest.skip("the file system keeps no extended attributes")
    run(resuming(name))
    assert output.stat().st_mtime_ns == mark["time"]
    assert command(*resuming(name).split(), "--max-new-tokens", 5)[0] == 2


@pytest.mark.parametrize("name", ["score.json", "comparison.json"])
def test_score_keeps_its_json(name, run):
    # A signature names the version of sacreBLEU or rouge-score.
    new, old = (
        json.loads(re.sub(r"\d+\.\d+\.\d+", "", text))
        for text in (run(REPORTS[name]), Path(name).read_text("utf-8"))
    )
    # The release's ROUGE cut German words at each umlaut, which is corrected.
    assert all("tok:unicode" in new[key]["signature"] for key in new if key.startswith("rouge"))
    assert_keeps(new, old, r"^/rouge\w+/(score|signature)")


def test_bench_keeps_its_json(run):
    report = json.loads(run(REPORTS["bench.json"]))
    varying = "^/(date|hardware|versions)|second|peak_memory|/ratio"
    assert_keeps(report, released("bench.json"), varying)

    # Times differ from run to run, so their meaning shows in how they relate.
    plain, ours = report["systems"]
    ratio = ours["speed_up_over"][plain["name"]]["ratio"]
    assert ratio == pytest.approx(plain["seconds"] / ours["seconds"])
    assert ours["seconds"] == pytest.approx(sum(ours["batch_seconds"]))
    assert ours["seconds"] == pytest.approx(ours["encoder_seconds"] + ours["decoder_seconds"])
    assert ours["median_seconds"] == pytest.approx(ours["seconds"] / 2)
    assert ours["median_seconds"] <= ours["p95_seconds"] <= max(ours["batch_seconds"])
    speed = ours["by_batch_size"][0]["tokens_per_second"]
    assert speed == pytest.approx(ours["tokens"] / ours["seconds"])
