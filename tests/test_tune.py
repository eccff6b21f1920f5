"""`specdec tune`. What depends on a clock is tested with a clock that counts passes."""

import re
import shlex

import pytest
import torch
from fairseq_tools import CAPTIONS, DRAFTER, VERIFIER
from scripted import before_each_pass
from tiny import DATA, SENTENCES

import specdec
from specdec import timing
from specdec.drafters.independent.drafter import IndependentDrafter, NativeIndependentDrafter
from specdec.engine import engine
from specdec.evaluation.metrics import score
from specdec.evaluation.tuning import probe
from specdec.evaluation.tuning.probe import Costs, Profile

TEXT = ["-i", DATA / "captions.en"]


class Clock:
    """A pass takes 1 and `token` for each draft token; a Spec-Drafter's draft takes `draft`."""

    now, token, draft = 0.0, 0.0, 0.0

    def perf_counter(self):
        return self.now


@pytest.fixture
def clock(monkeypatch):
    clock = Clock()

    def timed_pass(cache, blocks):
        clock.now += 1 + clock.token * (max(len(block.tokens) for block in blocks) - 1)

    def timed(draft):
        def timed_draft(*arguments):
            clock.now += clock.draft
            return draft(*arguments)

        return timed_draft

    before_each_pass(monkeypatch, timed_pass)
    for kind in (IndependentDrafter, NativeIndependentDrafter):
        monkeypatch.setattr(kind, "draft", timed(kind.draft))
    for module in (probe, timing, engine):
        monkeypatch.setattr(module, "time", clock)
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
    costs = Costs(encoder=50, passes=100, one_pass={0: 2.0, 3: 3.0})
    profile = Profile(alpha=0.5, start=10, draft={1: 0.2, 3: 0.75})
    assert profile.expected_tokens(3) == (1 - 0.5**4) / (1 - 0.5)
    assert profile.ideal_speed_up(3, costs) == pytest.approx(1.875 / (3 * 0.1 + 1))
    assert profile.expected_speed_up(3, costs) == pytest.approx(250 / (60 + 100 / 1.875 * 3.75))
    assert Profile(1.0, 0, {}).expected_tokens(3) == 4


def test_it_measures_the_costs_and_ends_with_flags_that_work(clock, command):
    clock.token, clock.draft = 0.1, 0.25
    report = tune(command, VERIFIER, *TEXT, "--drafter", "copy", DRAFTER, "--timed-lines", 4)
    _, relative = table(report, "0")
    assert [relative[size] for size in ("0", "1", "8")] == ["1.00", "1.10", "1.80"]
    copy, drafter = table(report, "alpha")
    assert (copy["c"], drafter["c"]) == ("0.000", "0.250")
    assert float(copy["alpha"]) < 0.2 < 0.6 < float(drafter["alpha"]) < 1

    rows = [row for row in table(report, "ideal speed-up") if row["drafter"] == str(DRAFTER)]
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
    flags = ["--drafter", DRAFTER, "--block-size", 2, "--batch-size", 3, "--timed-lines", 3]
    report = tune(command, VERIFIER, *TEXT, *flags)
    assert "Speculation will not pay" in report
    assert report.endswith("\n--drafter none --batch-size 3\n")


@pytest.mark.parametrize("lenience", [1, 0.5])
def test_alpha_is_the_overlap_along_the_verifiers_samples(lenience, command, tiny, reference):
    options = {"sample": True, "seed": 3, "temperature": 2.0, "max_new_tokens": 9}
    flags = ["--sample", "--seed", 3, "--temperature", 2, "--max-new-tokens", 9]
    flags += ["--block-size", 2, "--timed-lines", 3, "--lenience", lenience]
    flags += ["--drafter", tiny("bart", seed=1), "-i", DATA / "sentences.en"]
    [row] = table(tune(command, tiny("bart"), *flags), "alpha")

    verifier, overlaps = reference("bart"), []
    drafter = type(verifier)(tiny("bart", seed=1))
    results = specdec.load(tiny("bart"), drafter="none").generate(SENTENCES[:3], **options)
    for text, result in zip(SENTENCES, results, strict=False):
        inputs = verifier.tokenizer(text, return_tensors="pt")
        labels = torch.tensor([result.token_ids[:8]])  # there is no room for a draft of the ninth
        p, q = (
            (each.model(**inputs, labels=labels).logits[0] / 2).softmax(-1)
            for each in (verifier, drafter)
        )
        overlaps += torch.minimum(p / lenience, q).sum(-1).tolist()
    assert float(row["alpha"]) == pytest.approx(sum(overlaps) / len(overlaps), abs=0.0051)


def test_a_quality_budget_picks_beta_and_tau(clock, command):
    flags = [*TEXT, "--drafter", DRAFTER, "--block-size", 8, "-r", DATA / "captions.de"]
    flags += ["--metric", "chrf", "--batch-size", 6]
    report = tune(command, VERIFIER, *flags, "--max-drop", 100)
    assert "with relaxed acceptance (lossy)" in report
    rungs = table(report, "in budget")
    [(beta, tau)] = re.findall(r"--beta (\d+) --tau ([\d.]+)", report.splitlines()[-1])
    [chosen] = [row for row in rungs if row["relaxed (lossy)"] == f"beta {beta}, tau {tau}"]
    generator = specdec.load(VERIFIER, drafter=DRAFTER)
    results = generator.generate(CAPTIONS, block_size=8, beta=int(beta), tau=float(tau))
    references = (DATA / "captions.de").read_text("utf-8").splitlines()
    chrf = score([result.text for result in results], [references], ["chrf"])["chrf"]["score"]
    assert chosen["chrF"] == f"{chrf:.2f}"


def test_with_no_quality_to_spare_it_stays_strict(clock, command, tmp_path):
    greedy = specdec.load(VERIFIER).generate(CAPTIONS)
    (tmp_path / "own").write_text("".join(f"{result.text}\n" for result in greedy), "utf-8")
    flags = ["--drafter", DRAFTER, "--block-size", 8, "--batch-size", 6, "-r", tmp_path / "own"]
    report = tune(command, VERIFIER, *TEXT, *flags, "--max-drop", 0)
    *within, last = [row["in budget"] for row in table(report, "in budget")]
    assert (within, last) == (["yes"] * len(within), "no")
    assert "--beta" not in report.splitlines()[-1]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--drafter", "none"], "name another"),
        (["--drafter", DRAFTER, "--block-size", 2, 9], "more than the 8 tokens"),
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
