"""Programs written for release 767601a keep working.

Only the public surface is used here, so that moving a module can never call for an edit.
"""

import dataclasses
import gzip
import inspect
import os
import re
import runpy
import shlex
import subprocess
import sys
from argparse import ArgumentParser
from pathlib import Path
from unittest.mock import patch

import fairseq_tools
import pytest
import torch
from fairseq import models, options, registry, tasks
from release_tools import (
    CAPTIONS,
    RECIPES,
    RELEASED,
    VERIFIER,
    assert_keeps,
    assert_same_results,
    released,
    rows,
)

import specdec
from specdec.cli.main import main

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


@pytest.fixture
def news_recipe(tmp_path, monkeypatch):
    """Gives the last `specdec` command. A stub stands in for it, as it would train for an hour."""
    monkeypatch.chdir(tmp_path)
    for folder in ("stubs", "corpora/news", "corpora/wmt", "corpora/cnndm"):
        os.makedirs(folder)
    for text in ("news/wmt-parallel.en", "news/wmt-mono.en", "cnndm/train.source"):
        gzip.open(f"corpora/{text}.gz", "wb").close()
    Path("corpora/wmt/newstest2013.en").touch()
    Path("stubs/specdec").write_text('#!/bin/sh\necho "$@"\n')
    Path("stubs/specdec").chmod(0o755)
    return lambda name: recipe(f"news.sh {name} corpora work", HF_HUB_OFFLINE="1").splitlines()[-1]


@pytest.mark.parametrize("name", ["t5-small.en-de", "t5-base.en-de", "bart-large-cnn.summary"])
def test_the_news_recipe_takes_its_names(name, news_recipe):
    last = news_recipe(name)
    assert last.startswith("train ")
    assert f" work/{name} " in f"{last} "


@pytest.mark.parametrize(
    ("name", "left", "flags"),
    [
        ("t5-small.en-de", "t5-small.en-de/work/train.txt", "-i work/news.en"),
        ("t5-base.en-de", "news-sample.en", "--minutes 32"),
        ("bart-large-cnn.summary", "bart-large-cnn.summary/work/train.txt", "--minutes 22"),
    ],
)
def test_the_news_recipe_finishes_a_run_with_the_flags_that_began_it(
    name, left, flags, news_recipe
):
    assert flags not in news_recipe(name)
    Path("work", left).parent.mkdir(parents=True, exist_ok=True)
    Path("work", left).touch()
    assert flags in news_recipe(name)


@pytest.mark.usefixtures("stored")
def test_compare(capsys):
    systems = ["--system", "none", "--system", "independent.pt block_size=4"]
    compare(VERIFIER, "captions.en", "captions.de", "--every", "6", *systems)
    table = [line.split("|")[1:-1] for line in capsys.readouterr().out.splitlines() if "|" in line]
    row = {key.strip(): cell.strip() for key, cell in zip(table[0], table[-1], strict=True)}
    assert {"system", "BLEU", "seconds", "speed-up"} <= row.keys()
    assert row["= first"] == "2"
    assert float(row["tokens per pass"]) > 1
