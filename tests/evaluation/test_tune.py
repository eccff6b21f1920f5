"""`specdec tune`. What depends on a clock is tested with a clock that counts passes."""

import re
import shlex
from types import SimpleNamespace

import pytest
import torch
from fairseq_tools import BIDIRECTIONAL, CAPTIONS, VERIFIER
from tiny import DATA, SENTENCES

import specdec
from specdec.evaluation.harness import Measurement
from specdec.evaluation.harness.ours import Ours
from specdec.evaluation.metrics import score
from specdec.evaluation.tuning.forecast import Forecast

TEXT = ["-i", DATA / "captions.en"]


@pytest.fixture
def clock(monkeypatch):
    """A pass takes 1 and `token` for each draft token; a Spec-Drafter's draft takes `draft`."""

    def counted(system, inputs, decode=Ours.__call__):
        own, name = decode(system, inputs), system.generator.drafter.name
        size = 0 if name == "none" else system.options.block_size or 8
        costs = {
            "draft": clock.draft * (name == str(BIDIRECTIONAL)),
            "verify": 1 + clock.token * size,
        }
        own.parts = dict.fromkeys(own.parts, 0.0)
        own.parts |= {part: cost * own.batch_passes for part, cost in costs.items()}
        own.turn_seconds = [sum(own.parts.values())]
        return own

    clock = SimpleNamespace(token=0.0, draft=0.0)
    monkeypatch.setattr(Ours, "__call__", counted)
    return clock


def table(report, title):
    """The rows of the table that has a column with this title."""
    [text] = [part for part in report.split("\n\n") if re.search(rf"\| +{title} +\|", part)]
    titles, _, *rows = ([c.strip() for c in line.split("|")[1:-1]] for line in text.splitlines())
    return [dict(zip(titles, row, strict=True)) for row in rows]


def tune(command, model, *flags):
    code, out, err = command("tune", model, *flags)
    assert code == 0, err
    return out


def test_the_formulas():
    def measured(draft, verify, lengths=(), passes=100):
        parts = {"encode": 50, "draft": passes * draft, "verify": passes * verify}
        return Measurement(batch_passes=passes, parts=parts, accepted_lengths=lengths)

    # The first 10 drafts take 1.2 each, and the other 90 take 0.2.
    plain, openings = measured(0, 2.0), measured(1.2, 2.5, passes=10)
    forecast = Forecast(plain, measured(0.3, 2.5, [[2, 1, 1], [1, 2], [1]]), openings)
    assert forecast.expected_tokens(3) == (1 - 0.5**4) / (1 - 0.5)
    assert forecast.ideal_speed_up(3) == pytest.approx(1.875 / (3 * 0.1 + 1))
    expected = forecast.expected_speed_up(3, measured(0.85, 3.0))
    assert expected == pytest.approx(250 / (60 + 100 / 1.875 * 3.75))
    assert Forecast(plain, measured(0, 1, [[2, 2]]), openings).expected_tokens(3) == 4


def test_it_measures_the_costs_and_ends_with_flags_that_work(clock, command):
    clock.token, clock.draft = 0.1, 0.25
    report = tune(command, VERIFIER, *TEXT, "--drafter", "copy", BIDIRECTIONAL)
    _, relative = table(report, "0")
    assert [relative[size] for size in ("0", "1", "8")] == ["1.00", "1.10", "1.80"]
    copy, drafter = table(report, "alpha")
    assert (copy["c"], drafter["c"]) == ("0.000", "0.250")
    assert float(copy["alpha"]) < 0.2 < 0.6 < float(drafter["alpha"]) < 1

    rows = [row for row in table(report, "ideal speed-up") if row["drafter"] == str(BIDIRECTIONAL)]
    assert [row["block size"] for row in rows] == ["1", "2", "3", "5", "8", "default"]
    assert float(rows[0]["expected"][:-1]) == pytest.approx(
        float(rows[0]["measured"][:-1]), abs=0.1
    )
    best = max(rows, key=lambda row: float(row["measured"][:-1]))
    assert f"has {best['measured']} the speed" in report
    code, _, summary = command("generate", VERIFIER, *TEXT, *shlex.split(report.splitlines()[-1]))
    assert code == 0
    assert float(re.findall(r"([\d.]+) tokens per pass", summary)[0]) > 2


def test_it_says_when_speculation_will_not_pay(clock, command):
    clock.draft = 9
    flags = ["--drafter", BIDIRECTIONAL, "--block-size", 2, "--batch-size", 3, "--timed-lines", 3]
    report = tune(command, VERIFIER, *TEXT, *flags)
    assert "Speculation will not pay" in report
    assert report.endswith("\n--drafter none --batch-size 3\n")


@pytest.mark.parametrize("lenience", [1, 0.5])
def test_alpha_is_the_overlap_along_the_verifiers_samples(
    lenience, command, tiny, reference, tmp_path
):
    """About 1,000 drafts are tried, so chance moves their acceptance rate by about 0.015."""
    (tmp_path / "text").write_text("".join(f"{text}\n" for text in SENTENCES * 12))
    flags = ["--sample", "--seed", 3, "--temperature", 2, "--max-new-tokens", 9]
    flags += ["--block-size", 1, "--batch-size", 32, "--lenience", lenience]
    flags += ["--drafter", tiny("bart", seed=1), "-i", tmp_path / "text"]
    [row] = table(tune(command, tiny("bart"), *flags), "alpha")

    verifier, overlaps = reference("bart"), []
    drafter = type(verifier)(tiny("bart", seed=1))
    options = {"sample": True, "seed": 3, "temperature": 2.0, "max_new_tokens": 9}
    results = specdec.load(tiny("bart"), drafter="none").generate(SENTENCES, **options)
    for text, result in zip(SENTENCES, results, strict=True):
        inputs = verifier.tokenizer(text, return_tensors="pt")
        labels = torch.tensor([result.token_ids[:8]])  # there is no room for a draft of the ninth
        p, q = (
            (each.model(**inputs, labels=labels).logits[0] / 2).softmax(-1)
            for each in (verifier, drafter)
        )
        overlaps += torch.minimum(p / lenience, q).sum(-1).tolist()
    assert float(row["alpha"]) == pytest.approx(sum(overlaps) / len(overlaps), abs=0.04)


def test_a_quality_budget_picks_beta_and_tau(clock, command):
    flags = [*TEXT, "--drafter", BIDIRECTIONAL, "--block-size", 8, "-r", DATA / "captions.de"]
    flags += ["--metric", "chrf", "--batch-size", 6]
    report = tune(command, VERIFIER, *flags, "--max-drop", 100)
    assert "with relaxed acceptance (lossy)" in report
    rungs = table(report, "in budget")
    [(beta, tau)] = re.findall(r"--beta (\d+) --tau ([\d.]+)", report.splitlines()[-1])
    [chosen] = [row for row in rungs if row["relaxed (lossy)"] == f"beta {beta}, tau {tau}"]
    generator = specdec.load(VERIFIER, drafter=BIDIRECTIONAL)
    results = generator.generate(CAPTIONS, block_size=8, beta=int(beta), tau=float(tau))
    references = (DATA / "captions.de").read_text("utf-8").splitlines()
    chrf = score([result.text for result in results], [references], ["chrf"])["chrf"]["score"]
    assert chosen["chrF"] == f"{chrf:.2f}"


def test_with_no_quality_to_spare_it_stays_strict(clock, command, tmp_path):
    greedy = specdec.load(VERIFIER).generate(CAPTIONS)
    (tmp_path / "own").write_text("".join(f"{result.text}\n" for result in greedy), "utf-8")
    flags = [
        "--drafter",
        BIDIRECTIONAL,
        "--block-size",
        8,
        "--batch-size",
        6,
        "-r",
        tmp_path / "own",
    ]
    report = tune(command, VERIFIER, *TEXT, *flags, "--max-drop", 0)
    *within, last = [row["in budget"] for row in table(report, "in budget")]
    assert (within, last) == (["yes"] * len(within), "no")
    assert "--beta" not in report.splitlines()[-1]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--drafter", "none"], "name another"),
        (["--drafter", BIDIRECTIONAL, "--block-size", 2, 9], "more than the 8 tokens"),
        (["--block-size", 0], "--block-size must"),
        (["--timed-lines", 0], "--timed-lines must"),
        (["--beta", 3], "unrecognized arguments"),
        (["-i", "/dev/null"], "no text"),
        (["--max-new-tokens", 1], "too short"),
        (["--max-drop", 1], "needs references"),
        (["-r", DATA / "captions.de"], "needs --max-drop"),
        (["--max-drop", "nan", "-r", DATA / "captions.de"], "--max-drop must"),
        (["--max-drop", 1, "-r", DATA / "article.txt"], "numbers of examples differ: 12"),
        (["--max-drop", 1, "-r", DATA / "captions.de", "--sample"], "cannot go with --sample"),
    ],
)
def test_mistakes(flags, message, command):
    code, out, err = command("tune", VERIFIER, *TEXT, *flags)
    assert (code, out) == (2, "")
    assert message in err
