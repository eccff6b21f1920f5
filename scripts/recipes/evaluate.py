"""The recipes' last stages: tune on the dev set, decode the test set, and print the tables.

Every output comes from fairseq-generate's own `main`. Running it in one process lets the systems
take turns, shard by shard, so that a machine's drift hits them alike.
"""

import argparse
import io
import json
import logging
import re
import sys
from contextlib import redirect_stdout
from dataclasses import dataclass
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

from subwords import lines
from tabulate import tabulate

from specdec.errors import SpecDecError
from specdec.evaluation.fairseq_log import read_log
from specdec.evaluation.metrics import score
from specdec.io.writing import replacing
from specdec.timing import in_turns

BEAM, GREEDY = "fairseq, beam 5", "fairseq, greedy"
OUR_BEAM, OUR_GREEDY = "specdec, beam 5, no drafter", "specdec, no drafter"
BLOCKWISE = "Blockwise, k = "
# The batch size for runs that are not timed.
LARGE_BATCH = 64
SPEED = re.compile(r"Translated .* \(([\d,]+) tokens\) in .* ([\d.]+) tokens/s")

# Maps each system's name to its flags.
Systems = dict[str, list[object]]


@dataclass(frozen=True)
class Figures:
    texts: list[str]
    # The keys are the metrics' names. Tuning uses the first metric.
    scores: dict[str, float]
    tokens_per_pass: float | None
    seconds: float

    @property
    def quality(self) -> float:
        return next(iter(self.scores.values()))


class Experiment:
    def __init__(self, flags: argparse.Namespace, generate_flags: list[str]) -> None:
        self.flags, self.generate_flags = flags, generate_flags
        self.choice_file = flags.work / "tuned.json"
        # A folder that an earlier release trained has no Blockwise heads.
        self.heads = next(flags.work.glob("blockwise.pt"), None)
        self.largest_block = max(flags.block_sizes)
        self.grid = list(product(flags.betas, flags.taus))

    def tune(self) -> None:
        """Pick the fastest strict block size, and the best β and τ within the quality budget."""
        self._run("valid", self._dev_systems(), timed=True)
        relaxed = {_label(*pair): self._drafted(self.largest_block, *pair) for pair in self.grid}
        self._run("valid", relaxed, timed=False)

        def fastest(label: str) -> int:
            sizes = self.flags.block_sizes
            return min(sizes, key=lambda k: self._figures("valid", f"{label}{k}").seconds)

        bar = self._figures("valid", OUR_GREEDY).quality - self.flags.max_drop
        figures = {pair: self._figures("valid", _label(*pair)) for pair in self.grid}
        good = {pair: f.tokens_per_pass or 0 for pair, f in figures.items() if f.quality >= bar}
        ranked = good or {pair: f.quality for pair, f in figures.items()}
        beta, tau = max(ranked, key=ranked.__getitem__)
        chosen = {"block_size": fastest("k = "), "beta": beta, "tau": tau}
        chosen |= {"blockwise_size": fastest(BLOCKWISE)} if self.heads else {}
        self.choice_file.write_text(json.dumps(chosen))

    def decode(self) -> None:
        self._run("test", self._test_systems(), timed=True)

    def score(self) -> None:
        test = self._logged("test", self._test_systems())
        baselines = [name for name in (BEAM, GREEDY, OUR_BEAM, OUR_GREEDY) if name in test]
        _print_table("Test set, batch size 1", test, GREEDY, baselines)
        dev = self._logged("valid", self._dev_systems())
        _print_table("Dev set, strict, batch size 1", dev, OUR_GREEDY, [OUR_GREEDY])

        metric = next(iter(dev[OUR_GREEDY].scores))
        print(f"Dev set, relaxed (lossy), k = {self.largest_block}: {metric} / tokens per pass\n")
        rows = []
        for beta in self.flags.betas:
            row = [self._figures("valid", _label(beta, tau)) for tau in self.flags.taus]
            rows.append(
                [f"β = {beta}", *(f"{f.quality:.2f} / {f.tokens_per_pass:.2f}" for f in row)]
            )
        print(tabulate(rows, ["", *(f"τ = {tau:g}" for tau in self.flags.taus)], "pipe"))

    def _dev_systems(self) -> Systems:
        sizes = self.flags.block_sizes
        systems = {OUR_GREEDY: self._ours("none")} | {f"k = {k}": self._drafted(k) for k in sizes}
        return systems | self._blockwise(sizes)

    def _test_systems(self) -> Systems:
        chosen = json.loads(self.choice_file.read_text())
        size, beta, tau = chosen["block_size"], chosen["beta"], chosen["tau"]
        relaxed = f"relaxed (lossy), k = {self.largest_block}, {_label(beta, tau)}"
        return {
            BEAM: ["--beam", 5],
            GREEDY: ["--beam", 1],
            OUR_BEAM: [*self._ours("none"), "--beam", 5],
            OUR_GREEDY: self._ours("none"),
            **self._blockwise([chosen.get("blockwise_size", size)]),
            f"strict, k = {size}": self._drafted(size),
            relaxed: self._drafted(self.largest_block, beta, tau),
        }

    def _ours(self, drafter: object) -> list[object]:
        plugin = ["--user-dir", self.flags.plugins, "--task", "specdec"]
        return [*plugin, "--beam", 1, "--print-step", "--drafter", drafter]

    def _drafted(self, size: int, beta: int = 1, tau: float | None = None) -> list[object]:
        relaxed = [] if tau is None else ["--beta", beta, "--tau", tau]
        return [*self._ours(self.flags.work / "drafter.pt"), "--block-size", size, *relaxed]

    def _blockwise(self, sizes: list[int]) -> Systems:
        flags = self._ours(self.heads)
        return {f"{BLOCKWISE}{k}": [*flags, "--block-size", k] for k in sizes if self.heads}

    def _run(self, split: str, systems: Systems, timed: bool) -> None:
        """Decode the split with each system, skipping shards that an earlier run has logged."""
        rounds, batch_size = (self.flags.rounds, 1) if timed else (1, LARGE_BATCH)
        # Shard by the world size: fairseq-generate parses --num-shards, but ignores it.
        shared = [*self.generate_flags, "--distributed-world-size", rounds, "--gen-subset", split]
        configs = {
            name: _parse([*shared, "--batch-size", batch_size, *system])
            for name, system in systems.items()
        }

        def decode_shard(name: str, shard: int) -> None:
            path = self._log_folder(split, name) / f"{shard}.log"
            if not path.exists():
                print(f"{split}: {name}, part {shard + 1} of {rounds}", file=sys.stderr)
                path.parent.mkdir(parents=True, exist_ok=True)
                configs[name].distributed_training.distributed_rank = shard
                log = _generate(configs[name])
                with replacing(path) as file:
                    file.write(log.encode())

        # The times are read from the logs, as fairseq's own clock leaves out loading.
        list(in_turns({name: partial(decode_shard, name) for name in systems}, range(rounds)))

    def _log_folder(self, split: str, name: str) -> Path:
        return self.flags.work / "logs" / split / re.sub(r"[^\w.]+", "-", name)

    def _logged(self, split: str, systems: Systems) -> dict[str, Figures]:
        """An earlier release decoded with fewer systems."""
        names = (name for name in systems if self._log_folder(split, name).is_dir())
        return {name: self._figures(split, name) for name in names}

    def _figures(self, split: str, name: str) -> Figures:
        log = "".join(p.read_text("utf-8") for p in self._log_folder(split, name).glob("*.log"))
        outputs = read_log(log.split("\n"))
        texts, references = [o.text for o in outputs], [o.reference or "" for o in outputs]
        if self.flags.corpus:
            references = list(lines(self.flags.corpus, f"{split}.{self.flags.target}"))
        tokens, passes = sum(o.tokens or 0 for o in outputs), sum(o.passes or 0 for o in outputs)
        seconds = sum(int(n.replace(",", "")) / float(rate) for n, rate in SPEED.findall(log))
        scores = self._scores(texts, references)
        return Figures(texts, scores, tokens / passes if passes else None, seconds)

    def _scores(self, texts: list[str], references: list[str]) -> dict[str, float]:
        scores: dict[str, float] = {}
        for metric in self.flags.metrics:
            sides = [texts, references]
            # A data-bin of the user's own is taken to be tokenized already.
            if metric == "compound-bleu" and self.flags.corpus:
                from sacremoses import MosesTokenizer

                moses = MosesTokenizer(self.flags.target)
                sides = [[moses.tokenize(t, return_str=True) for t in side] for side in sides]
            scores |= {key: s["score"] for key, s in score(sides[0], sides[1:], [metric]).items()}
        return scores


def _label(beta: int, tau: float) -> str:
    return f"β = {beta}, τ = {tau:g}"


def _parse(arguments: list[object]) -> Any:
    from fairseq import options
    from fairseq.dataclass.utils import convert_namespace_to_omegaconf

    words = [*map(str, arguments), "--num-workers", "0", "--no-progress-bar"]
    parser = options.get_generation_parser()
    return convert_namespace_to_omegaconf(options.parse_args_and_arch(parser, words))


def _generate(config: Any) -> str:
    """Run fairseq-generate, and return everything that it prints."""
    from fairseq_cli import generate

    with redirect_stdout(io.StringIO()) as log:
        logging.basicConfig(stream=log, level=logging.INFO, force=True)
        generate.main(config)
    logging.basicConfig(level=logging.WARNING, force=True)
    return log.getvalue()


def _print_table(
    title: str, systems: dict[str, Figures], greedy: str, baselines: list[str]
) -> None:
    rows = [
        {
            "system": name,
            **figures.scores,
            "= greedy": sum(map(str.__eq__, figures.texts, systems[greedy].texts)),
            "tokens per pass": figures.tokens_per_pass,
            "seconds": figures.seconds,
            **{f"speed over {b}": systems[b].seconds / figures.seconds for b in baselines},
        }
        for name, figures in systems.items()
    ]
    print(f"{title}, {len(systems[greedy].texts)} examples\n")
    print(tabulate(rows, "keys", "pipe", floatfmt=".2f"), end="\n\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="After --: fairseq's flags.")
    add = parser.add_argument
    add("stage", choices=("tune", "decode", "score"))
    add("--work", type=Path, required=True, help="holds drafter.pt, and gets the logs")
    add("--plugins", required=True, help="the fairseq_plugins folder")
    add("--corpus", type=Path, help="for raw references (default: those of the data-bin)")
    add("--target", help="the references' language")
    add("--metrics", nargs="+", required=True)
    add("--block-sizes", type=int, nargs="+", required=True)
    add("--betas", type=int, nargs="+", required=True)
    add("--taus", type=float, nargs="+", required=True)
    add("--max-drop", type=float, default=0.5, help="the dev score that relaxing may cost")
    add("--rounds", type=int, default=4, help="turns that each timed system takes")
    cut = sys.argv.index("--") if "--" in sys.argv else len(sys.argv)
    flags = parser.parse_args(sys.argv[1:cut])
    getattr(Experiment(flags, sys.argv[cut + 1 :]), flags.stage)()


if __name__ == "__main__":
    try:
        main()
    except SpecDecError as error:
        sys.exit(f"error: {error}")
