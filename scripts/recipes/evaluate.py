#!/usr/bin/env python
"""Run the SpecDec paper's experiments on trained models, and write their tables and plots.

    evaluate.py --work DIR --drafter DRAFTER --blockwise HEADS -- DATA --path VERIFIER --remove-bpe

What follows -- goes to fairseq-generate, and begins with the data-bin. With --source, it is a
Hugging Face verifier and flags of `specdec generate`. Run it again to resume.
"""

import argparse
import json
import logging
import math
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import product
from pathlib import Path

# A process that has started CUDA cannot fork, and by default asking for a GPU starts it.
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"

import report
from decodings import Decodings, Split, Systems
from fairseq.utils import import_user_module
from quality import Judge
from report import BEAM, GREEDY, OUR_BEAM, OUR_GREEDY
from text_decoding import TextSplit

from specdec.errors import SpecDecError, failing_as
from specdec.evaluation.harness import Report
from specdec.evaluation.metrics import METRICS
from specdec.io.writing import LineWriter
from specdec.options import flag

STAGES = ("tune", "decode", "score")
# The batch size for runs that are not timed.
LARGE_BATCH = 64
SWEEP_ROUNDS = 2


@dataclass(frozen=True)
class Choice:
    """What was tuned on the dev set."""

    block_size: int
    beta: int
    tau: float
    relaxed_size: int
    blockwise_size: int | None


class Experiments:
    def __init__(self, flags: argparse.Namespace, generate_flags: list[str]) -> None:
        self.flags, self.sizes = flags, sorted(set(flags.block_sizes))
        drafters: list[Path] = flags.drafter or [flags.work / "drafter.pt"]
        self.drafter, self.other_drafters = drafters[0], drafters[1:]
        self.heads = flags.blockwise or next(flags.work.glob("blockwise.pt"), None)
        for path in filter(None, [*drafters, self.heads]):
            if not path.exists():
                raise SpecDecError(f"{path} does not exist")
        # fairseq's own decoding is a baseline, where fairseq can run the verifier.
        self.in_fairseq = not flags.source
        text_split = partial(TextSplit.open, corpus=flags.corpus, language=flags.source)
        split = Split.open if self.in_fairseq else text_split
        with failing_as("cannot read the data-bin", OSError):
            self.dev, self.test = (split(name, generate_flags) for name in ("valid", "test"))
        if self.in_fairseq:  # once, and not in each decoding's fork
            import_user_module(argparse.Namespace(user_dir=str(flags.plugins)))
        self.sample = self.dev.sample(flags.sweep_lines, flags.work / "logs" / "sample-bin")
        self.judge = Judge(flags.metrics, flags.corpus, flags.target)
        self.decodings = Decodings(flags.work / "logs")

    # The stages. Each also runs whatever it needs of those before it.

    def tune(self) -> None:
        with LineWriter(str(self.flags.work / "tuned.json")) as writer:
            writer.write(json.dumps(vars(self.choice)))

    def decode(self) -> None:
        self._report(self.main_table)

    def score(self) -> None:
        self._report(self.main_table, self.drafters, self.block_sizes, self.relaxing, self.batches)

    def _report(self, *sections: Callable[[], str]) -> None:
        self.tune()
        parts = [report.SMOKE] * self.flags.smoke + [section() for section in sections]
        text = "\n\n".join([*parts, report.versions(self.judge.signatures)])
        if warnings := sorted(self.decodings.warnings):
            text += "\n\n## Warnings\n" + "".join(f"\n- {each}" for each in warnings)
        with LineWriter(str(self.flags.work / "results.md")) as writer:
            writer.write(text)
        print(text)

    # Tuning.

    @cached_property
    def choice(self) -> Choice:
        """The fastest block sizes, for the β and τ that gain most within the quality budget."""

        def fastest(system: Callable[[int], Systems]) -> int:
            if len(self.sizes) == 1:
                return self.sizes[0]
            return max(
                self.sizes, key=lambda k: self.sweep[next(iter(system(k)))].tokens_per_second
            )

        blockwise_size = fastest(self.blockwise) if self.heads else None
        return Choice(fastest(self.strict), *self.tolerance, fastest(self.relaxed), blockwise_size)

    @cached_property
    def grid(self) -> dict[tuple[int, float], tuple[float, float]]:
        """The dev score and tokens per pass for each β and τ. (1, 0) is greedy decoding."""
        pairs = [(1, 0.0), *product(sorted(set(self.flags.betas)), sorted(set(self.flags.taus)))]
        systems = {OUR_GREEDY: self._ours("none")}
        for pair in pairs[1:]:
            systems |= self.relaxed(self.sizes[-1], pair)
        decoded = self.decodings.run(self.dev, systems, LARGE_BATCH, rounds=1).values()
        return {
            pair: (self.judge.quality(self.dev.name, own), own.tokens_per_pass or 1)
            for pair, own in zip(pairs, decoded, strict=True)
        }

    @cached_property
    def tolerance(self) -> tuple[int, float]:
        if len(self.flags.betas) == len(self.flags.taus) == 1:
            return self.flags.betas[0], self.flags.taus[0]
        relaxed = dict(self.grid)
        bar = relaxed.pop((1, 0))[0] - self.flags.max_drop
        if good := [pair for pair, (quality, _) in relaxed.items() if quality >= bar]:
            return max(good, key=lambda pair: relaxed[pair][1])
        return max(relaxed, key=relaxed.__getitem__)

    @cached_property
    def sweep(self) -> Report:
        """Every drafter and block size on the dev sample, at batch size 1."""
        systems = self.baselines() | self.strict(None)
        for size in self.sizes:
            systems |= {**self.blockwise(size), **self.strict(size), **self.relaxed(size)}
        for drafter in self.other_drafters:
            systems |= self.strict(self.sizes[-1], drafter)
        return self.decodings.run(self.sample, systems, 1, SWEEP_ROUNDS)

    # The experiments.

    def main_table(self) -> str:
        choice = self.choice
        systems: dict[str, list[object]] = {BEAM: ["--beam", 5], GREEDY: ["--beam", 1]}
        systems = (systems if self.in_fairseq else {}) | self.baselines()
        systems |= self.blockwise(choice.blockwise_size)
        systems |= {**self.strict(choice.block_size), **self.strict(None)}
        systems |= self.relaxed(choice.relaxed_size)
        decoded = self.decodings.run(self.test, systems, 1, self.flags.rounds)
        scores = self.judge.table(
            self.test.name, decoded, GREEDY if self.in_fairseq else OUR_GREEDY
        )
        return report.main_table(decoded, scores, self.decodings.hardware)

    def drafters(self) -> str:
        largest, files = self.sizes[-1], dict.fromkeys(self.blockwise(self.sizes[-1]), self.heads)
        for drafter in [self.drafter, *self.other_drafters]:
            files |= dict.fromkeys(self.strict(largest, drafter), drafter)
        files |= dict.fromkeys(self.strict(None), self.drafter)
        return report.drafters(self.sweep, files)

    def block_sizes(self) -> str:
        kinds: dict[str, Callable[[int], Systems]]
        kinds = {
            "Blockwise": self.blockwise,
            "strict": self.strict,
            "relaxed (lossy)": self.relaxed,
        }
        curves = {
            kind: {size: name for size in self.sizes for name in system(size)}
            for kind, system in kinds.items()
        }
        return report.block_sizes(self.sweep, curves, self.flags.work / "block-size.svg")

    def relaxing(self) -> str:
        plot = self.flags.work / "relaxed.svg"
        return report.relaxing(self.grid, self.judge.metric_name, self.sizes[-1], plot)

    def batches(self) -> str:
        systems = self.baselines() | self.strict(self.choice.block_size) | self.strict(None)
        systems |= self.relaxed(self.choice.relaxed_size)
        by_size = {
            size: self.decodings.run(self.sample, systems, size, SWEEP_ROUNDS)
            for size in sorted(set(self.flags.batch_sizes))
        }
        return report.batches(by_size, self.flags.work / "batch-size.svg")

    # The systems.

    def baselines(self) -> dict[str, list[object]]:
        plain = self._ours("none")
        ours = {OUR_BEAM: [*plain, "--beam", 5], OUR_GREEDY: plain}
        return {BEAM: ["--beam", 5], **ours} if self.in_fairseq else ours

    def strict(self, size: int | None, drafter: Path | None = None) -> dict[str, list[object]]:
        """Without a size, the draft's length adapts, and on a CPU it is a tree."""
        drafter = drafter or self.drafter
        name = f"strict, k = {size}" if size else "strict, adaptive draft"
        name += "" if drafter == self.drafter else f", {drafter.name}"
        return {name: self._ours(drafter, size)}

    def relaxed(self, size: int, pair: tuple[int, float] | None = None) -> dict[str, list[object]]:
        beta, tau = pair or self.tolerance
        flags = [*self._ours(self.drafter, size), "--beta", beta, "--tau", tau]
        return {f"relaxed (lossy), k = {size}, β = {beta}, τ = {tau:g}": flags}

    def blockwise(self, size: int | None) -> dict[str, list[object]]:
        return {f"Blockwise, k = {size}": self._ours(self.heads, size)} if self.heads else {}

    def _ours(self, drafter: object, size: int | None = None) -> list[object]:
        flags = ["--user-dir", self.flags.plugins, "--task", "specdec", "--print-step"]
        flags = [*(flags if self.in_fairseq else []), "--beam", 1]
        return [*flags, "--drafter", drafter, *(["--block-size", size] if size else [])]


def _at_least(least: float, kind: Callable[[str], float] = int) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not least <= (value := kind(text)) < math.inf:
            raise argparse.ArgumentTypeError(f"must be {least} or more")
        return value

    return number


def _parse(words: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add, count, amount = parser.add_argument, _at_least(1), _at_least(0, float)
    add("stage", nargs="?", choices=STAGES, default="score", help="stop after it (default: score)")
    add("--work", type=Path, required=True, help="gets results.md, the plots and the logs")
    add("--drafter", type=Path, action="append", help="repeat it to compare (default: drafter.pt)")
    add("--blockwise", type=Path, help="the heads (default: blockwise.pt in --work, if any)")
    add("--corpus", type=Path, help="for raw references (default: those of the data-bin)")
    add("--source", help="for a Hugging Face verifier: the language of the sources in --corpus")
    add("--target", help="the language of the references in --corpus")
    add("--metrics", nargs="+", choices=METRICS, default=["bleu"], help="tuning uses the first")
    add("--block-sizes", type=count, nargs="+", default=[2, 4, 6, 8], metavar="K")
    add("--betas", type=_at_least(2), nargs="+", default=[3, 5], metavar="B")
    add("--taus", type=amount, nargs="+", default=[1, 2, 3], metavar="T")
    add("--batch-sizes", type=count, nargs="+", default=[1, 4, 32], metavar="N")
    add("--max-drop", type=amount, default=0.5, help="the dev score that relaxing may cost")
    add("--sweep-lines", type=count, default=256, metavar="N", help="dev lines to time sweeps on")
    add("--rounds", type=count, default=4, help="turns that each system takes on the test set")
    add("--smoke", action="store_true", help="say in the report that the models are a smoke run's")
    add("--plugins", default=Path(__file__).parents[2] / "fairseq_plugins", help="their folder")
    flags = parser.parse_args(words)
    if bool(flags.corpus) != bool(flags.target):
        parser.error("--corpus and --target need each other")
    if flags.source and not flags.corpus:
        parser.error("--source needs --corpus")
    if len({path.name for path in flags.drafter or []}) < len(flags.drafter or []):
        parser.error("the tables name each --drafter by its file, so their names must differ")
    return flags


def main() -> None:
    cut = sys.argv.index("--") if "--" in sys.argv else len(sys.argv)
    flags, generate_flags = _parse(sys.argv[1:cut]), sys.argv[cut + 1 :]
    if not (generate_flags and (flags.source or Path(generate_flags[0]).is_dir())):
        raise SpecDecError("after --, give the data-bin first, and then --path VERIFIER")
    logging.basicConfig(format="%(message)s", level=logging.WARNING, force=True)
    getattr(Experiments(flags, generate_flags), flags.stage)()


if __name__ == "__main__":
    try:
        main()
    except SpecDecError as error:
        sys.exit(f"error: {error.worded(flag)}")
