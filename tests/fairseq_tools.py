"""fairseq's real commands, run in this process to spare their seconds of start-up."""

import io
import json
import logging
import math
import re
import sys
from collections import Counter, defaultdict
from contextlib import redirect_stdout
from dataclasses import dataclass
from importlib import import_module
from unittest.mock import patch

import pytest
import sentencepiece
import torch
from fairseq import checkpoint_utils, metrics
from tiny import DATA

ROOT = DATA.parent
SHIPPED = ROOT / "checkpoints" / "multi30k.en-de"
VERIFIER, DRAFTER = SHIPPED / "verifier.pt", SHIPPED / "drafter.pt"
BIDIRECTIONAL = SHIPPED / "bidirectional.pt"
PIECES = SHIPPED / "sentencepiece.bpe.model"
PLUGIN = ["--user-dir", ROOT / "fairseq_plugins", "--task", "specdec"]
CAPTIONS = (DATA / "captions.en").read_text("utf-8").splitlines()
TINY = [
    f"--{stack}-{name}={size}"
    for stack in ("encoder", "decoder")
    for name, size in {
        "layers": 2,
        "embed-dim": 16,
        "ffn-embed-dim": 24,
        "attention-heads": 2,
    }.items()
]


def run(command, *arguments):
    """What `fairseq-COMMAND` prints and logs."""
    main = import_module(f"fairseq_cli.{command}").cli_main
    root, output = logging.getLogger(), io.StringIO()
    with (
        patch.object(sys, "argv", [command, *map(str, arguments)]),
        patch.object(root, "handlers", [logging.StreamHandler(output)]),
        redirect_stdout(output),
    ):
        level = root.level
        root.setLevel(logging.INFO)
        try:
            main()
        finally:
            root.setLevel(level)
    return output.getvalue()


def train(data, folder, *flags, device=("--cpu",)):
    """The figures of each validation."""
    vars(checkpoint_utils.save_checkpoint).pop("best", None)  # state that outlives a run
    metrics.reset()
    usual = [
        "--optimizer",
        "adam",
        "--max-tokens",
        1024,
        "--num-workers",
        0,
        "--log-format",
        "json",
    ]
    return validations(run("train", data, "--save-dir", folder, *device, *usual, *flags))


def validations(log):
    return [json.loads(row) for row in re.findall(r'\{"epoch".*"valid_loss".*\}', log)]


def binarize(folder, texts, *flags):
    """`texts` maps each language to its lines, which become every split."""
    for language, lines in texts.items():
        (folder / f"text.{language}").write_text("".join(f"{line}\n" for line in lines), "utf-8")
    splits = [f"--{split}pref={folder / 'text'}" for split in ("train", "valid", "test")]
    source, target = texts
    run("preprocess", "-s", source, "-t", target, *splits, "--destdir", folder / "bin", *flags)
    return folder / "bin"


def in_pieces(lines):
    model = sentencepiece.SentencePieceProcessor(model_file=str(PIECES))
    return [" ".join(model.encode(line, out_type=str)) for line in lines]


def binarize_captions(folder, *flags):
    lines = {
        end: (DATA / f"captions.{end}").read_text("utf-8").splitlines() for end in ("en", "de")
    }
    dictionaries = ["--srcdict", SHIPPED / "dict.en.txt", "--tgtdict", SHIPPED / "dict.de.txt"]
    return binarize(folder, {k: in_pieces(v) for k, v in lines.items()}, *dictionaries, *flags)


def random_model(data, folder, *flags):
    """A checkpoint of fairseq-train's, with weights large enough for lively outputs."""
    train(data, folder, *TINY, "--max-update", 1, "--disable-validation", *flags)
    path = folder / "checkpoint_last.pt"
    content = torch.load(path)
    for key, tensor in content["model"].items():
        if key.endswith(("weight", "bias")):
            tensor.add_(torch.randn(tensor.shape) * 0.3)
    torch.save(content, path)
    return path


@dataclass
class Hypothesis:
    symbols: str
    text: str
    # In nats.
    score: float
    positional_scores: list
    passes: int | None


def hypotheses(log):
    """In the order of their sources, with each source's n-best list in its own order."""
    fields, ranks = defaultdict(dict), Counter()
    for kind, number, rest in re.findall(r"^([HDPI])-(\d+)\t(.*)$", log, re.MULTILINE):
        fields[int(number), ranks[kind, number]][kind] = rest.split("\t")
        ranks[kind, number] += 1
    assert fields, log
    return [
        Hypothesis(
            row["H"][1],
            row["D"][1],
            float(row["H"][0]) * math.log(2),
            [float(score) * math.log(2) for score in row["P"][0].split()],
            int(row["I"][0]) if "I" in row else None,
        )
        for _, row in sorted(fields.items())
    ]


def generate(data, model, *flags, device=("--cpu",)):
    usual = ["--beam", 1, "--num-workers", 0, *device]
    return hypotheses(run("generate", data, "--path", model, *usual, *flags))


def assert_same(ours, theirs):
    assert [each.symbols for each in ours] == [each.symbols for each in theirs]
    for mine, stock in zip(ours, theirs, strict=True):
        assert mine.text == stock.text
        assert mine.score == pytest.approx(stock.score, abs=1e-4)
        # These are printed to four places of base 2, which can add 0.7e-4.
        assert mine.positional_scores == pytest.approx(stock.positional_scores, abs=1.7e-4)


def tokens_per_pass(results):
    return sum(len(r.positional_scores) for r in results) / sum(r.passes for r in results)


LOGGING = "2024-01-01 10:00:00 | INFO | fairseq_cli.generate | loading model(s) from model.pt"


def entries(number, text, reference=None):
    """The lines that fairseq-generate logs for one example."""
    target = [] if reference is None else [f"T-{number}\t{reference}"]
    hypothesis = [f"H-{number}\t-0.25\ttok@@ ens", f"D-{number}\t-0.25\t{text}"]
    return [f"S-{number}\tsource", *target, *hypothesis, f"P-{number}\t-0.1000 -0.4000"]
