"""The experiments behind the manual's timed tables. docs/benchmarks.md describes each."""

import gzip
import json
import os
import random
import re
import subprocess
import sys
import textwrap
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from importlib.metadata import version
from itertools import islice
from pathlib import Path
from unittest.mock import patch

import numpy as np
import requests
from benchmark_features import Features
from benchmark_inputs import (
    ARTICLES,
    BART,
    CAPTIONS,
    GERMAN_NEWS,
    NEWS,
    PAIR,
    QUICK_INPUTS,
    SCRIPTS,
    T5_BASE,
    T5_SMALL,
    THREADS,
    TO_GERMAN,
    in_paragraphs,
    load,
)
from benchmark_shapes import shape_rows
from floors import floors

import specdec
from specdec.cli.console import progress_bar
from specdec.cli.main import main as specdec_command
from specdec.evaluation.bench.page import speed_against_quality
from specdec.evaluation.bench.report import Json, by_batch_size, title
from specdec.evaluation.bench.run import PLAIN
from specdec.evaluation.harness import Measurement, System, comparison, in_groups, run_experiment
from specdec.evaluation.harness.launches import count_launches, launch_row
from specdec.evaluation.harness.ours import Ours
from specdec.evaluation.harness.worker import converted_for_ctranslate2
from specdec.evaluation.markdown import Row, markdown, number, ratio
from specdec.evaluation.metrics import Yardstick
from specdec.evaluation.plots import svg
from specdec.evaluation.tuning.run import Tuning, speed_row
from specdec.hardware import cpu_name
from specdec.io.reading import Input, parse_line
from specdec.options import Options
from specdec.version import VERSION

DE, FR, INT8 = "--target-lang de", "--target-lang fr", "--dtype int8"
# The model, the number of inputs, and the flags of `specdec bench`.
HEADLINE = {
    "t5-base, English to German, float32": (T5_BASE, 80, DE),
    "t5-base, English to German, int8": (T5_BASE, 80, f"{DE} {INT8}"),
    "t5-base, English to German, int8, batches of 32": (
        T5_BASE,
        256,
        f"{DE} {INT8} --batch-size 32",
    ),
    "t5-base, English to French, float32, no trained drafter": (T5_BASE, 40, FR),
    "t5-small, English to German, int8": (T5_SMALL, 100, f"{DE} {INT8}"),
    "bart-large-cnn, summaries, int8": (BART, 10, INT8),
}
# The prefix, the inputs and their number, the text of the bigrams, and the longest output.
SAMPLING_TASKS = {
    "en→de": (TO_GERMAN, NEWS, 16, "news/wmt-parallel.de.gz", None),
    "CNN/DailyMail": ("summarize: ", ARTICLES, 3, "cnndm/train.target.gz", 100),
}
ONE_BY_ONE = Options(target_lang="de", batch_size=1)
# The model, the drafter, the inputs and their number, and the options.
LAUNCHES = {
    "t5-small": (T5_SMALL, "auto", NEWS, 60, ONE_BY_ONE),
    "t5-base": (T5_BASE, "auto", NEWS, 40, ONE_BY_ONE),
    "t5-base, batch size 32": (T5_BASE, "auto", NEWS, 96, replace(ONE_BY_ONE, batch_size=32)),
    "Multi30k, bidirectional drafter": (
        str(PAIR / "verifier.pt"),
        str(PAIR / "bidirectional.pt"),
        CAPTIONS[4],
        100,
        Options(batch_size=1),
    ),
}
# How many lines each number of the server's clients shares.
CLIENTS = {1: 24, 4: 48, 16: 96, 64: 192}


@dataclass(frozen=True)
class Tables:
    """Each public method makes the Markdown for the place of that name in the manual."""

    corpora: Path
    work: Path
    quick: bool

    def __post_init__(self) -> None:
        for name in (
            NEWS,
            GERMAN_NEWS,
            ARTICLES,
            *CAPTIONS,
            *(t[3] for t in SAMPLING_TASKS.values()),
        ):
            if not (self.corpora / name).is_file():
                raise specdec.SpecDecError(f"{self.corpora} lacks {name}")

    def machine(self) -> str:
        packages = ("torch", "transformers", "ctranslate2", "fairseq")
        versions = ", ".join(f"{package} {version(package)}" for package in packages)
        smoke = " These are the figures of a smoke test." * self.quick
        return f"{cpu_name()}, {THREADS} threads. specdec {VERSION}, {versions}.{smoke}"

    def summary(self) -> str:
        headings = ("Model and task", "Over plain decoding", "Over CTranslate2")
        rows = [{heading: row[heading] for heading in headings} for row in self._headline_rows()]
        return f"{markdown(rows)}\n\nMeasured on {cpu_name()}, with {THREADS} threads."

    def headline(self) -> str:
        return markdown(self._headline_rows())

    def floors(self) -> str:
        return floors(self._headline().items())

    def memory(self) -> str:
        return markdown(
            [
                {"Peak MB": work}
                | {s["name"]: number(s["peak_memory_bytes"] / 1e6, 0) for s in report["systems"]}
                for work, report in self._headline().items()
            ]
        )

    def batches(self) -> str:
        sweep = "2" if self.quick else "4 8 32"
        report = self._bench(T5_BASE, 64, f"{DE} {INT8} --peers --sweep {sweep}")
        plain, auto = by_batch_size(report, "tokens_per_second").values()
        return markdown(
            [
                {"Batch size": str(size), "Plain decoding": number(plain[size], 0)}
                | {"`auto`": number(auto[size], 0), "Speed-up": ratio(auto[size] / plain[size])}
                for size in plain
            ]
        )

    def beams(self) -> str:
        report = self._beams()
        over = {"Over our beam 4": PLAIN} | {
            f"Over {peer}": peer.lower() for peer in ("transformers", "CTranslate2")
        }
        return markdown([_bench_row(report, system, over) for system in report["systems"]])

    def plot(self) -> str:
        return svg(partial(speed_against_quality, self._beams()))

    def drafters(self) -> str:
        flags = f"{DE} --drafter {T5_SMALL} --drafter self --drafter auto --peers assisted"
        over = {"Over plain decoding": PLAIN, "Over assisted": f"transformers with {T5_SMALL}"}
        rows = []
        for way, more in (("greedy", ""), ("sampled", "--sample --seed 1")):
            report = self._bench(T5_BASE, 20, f"{flags} {more}")
            rows += [{"Decoding": way} | _bench_row(report, s, over) for s in report["systems"]]
        return markdown(rows)

    def sampling(self) -> str:
        plain, rows = load(T5_BASE, "none", "float32"), []
        for task, (prefix, name, count, text, longest) in SAMPLING_TASKS.items():
            counted, bigrams = self.work / "bigrams.txt", str(self.work / "bigram")
            counted.write_bytes(gzip.decompress((self.corpora / text).read_bytes()))
            _specdec("ngram", T5_BASE, "-i", counted, "-o", bigrams)
            inputs = [parse_line(n, s, "text") for n, s in enumerate(self._lines(name, count), 1)]
            greedy = Options(prefix=prefix, max_new_tokens=8 if self.quick else longest)
            for temperature, options in enumerate([greedy, replace(greedy, sample=True, seed=1)]):
                drafters = [T5_SMALL, bigrams, "copy"]
                tuning = Tuning(plain, drafters, options, [1, 3, 5], inputs, count, progress_bar)
                times, forecasts = tuning.measure()
                for drafter, own in forecasts.items():
                    tried = [s for s in tuning.candidates if s.drafter == drafter]
                    gains = [own.expected_speed_up(s.block_size or 0, times[s]) for s in tried]
                    row = {"task": task, "drafter": "", "temperature": str(temperature)}
                    row |= {"α": number(own.alpha), "c": number(own.cost_ratio)}  # noqa: RUF001
                    row |= speed_row(tried[np.argmax(gains)], times, own)
                    rows.append(row | {"drafter": Path(drafter).name})
        return markdown(rows)

    def hints(self) -> str:
        def edited(line: str) -> str:
            own = line.split()
            own[rng.randrange(len(own))] = rng.choice(words)
            return " ".join(own)

        lines, rng, auto = self._lines(NEWS, 60), random.Random(0), load(T5_BASE)
        words = [word for line in lines for word in line.split() if word.isalpha()]
        earlier = zip(lines, auto.generate(lines, target_lang="fr"), strict=True)
        turns = [[Input("", edited(line), hint=result.text)] for line, result in earlier]
        plain, unhinted, hinted = (
            Ours(auto.with_drafter(name), Options(target_lang="fr"))
            for name in ("none", "auto", "auto")
        )
        systems: dict[str, System] = {
            "plain decoding": lambda turn: plain([turn[0].text]),
            "`auto`": lambda turn: unhinted([turn[0].text]),
            "`auto`, with the hint": hinted,
        }
        return markdown(comparison(run_experiment(systems, turns)))

    def documents(self) -> str:
        def lines(paragraphs: list[list[str]]) -> Measurement:
            results = iter(model.generate([s for own in paragraphs for s in own], target_lang="de"))
            texts = (" ".join(r.text for r in islice(results, len(own))) for own in paragraphs)
            return Measurement.of([text.split() for text in texts])

        def document(width: int, paragraphs: list[list[str]]) -> Measurement:
            fill = textwrap.TextWrapper(width, break_on_hyphens=False, break_long_words=False).fill
            text = "\n\n".join(fill(" ".join(own)) for own in paragraphs)
            translated = model.translate(text, target_lang="de").text.split("\n\n")
            return Measurement.of([paragraph.split() for paragraph in translated])

        model = load(T5_SMALL)
        sources, references = (in_paragraphs(self._lines(n, 3003)) for n in (NEWS, GERMAN_NEWS))
        systems: dict[str, System] = {
            "`generate`, a sentence a line": lines,
            "`translate`, a paragraph a line": partial(document, sys.maxsize),
            "`translate`, wrapped at 70 columns": partial(document, 70),
        }
        report = run_experiment(systems, in_groups(sources, len(sources) // 3 + 1), warm_up=8)
        bleu = Yardstick([list(map(" ".join, references))], "bleu").of
        scores = {name: bleu(list(map(" ".join, own.outputs)))[1] for name, own in report.items()}
        return markdown(comparison(report, columns=lambda name: {"BLEU": number(scores[name])}))

    def server(self) -> str:
        def table(clients: int, lines: list[str]) -> list[Row]:
            def columns(name: str) -> Row:
                median, p95 = map(number, np.percentile(report[name].outputs, [50, 95]))
                speed = number(report[name].tokens_per_second, 0)
                return {
                    "Clients": str(clients),
                    "Median s": median,
                    "p95 s": p95,
                    "Tokens/s": speed,
                }

            systems = {name: partial(_crowd, url, clients) for name, url in urls.items()}
            report = run_experiment(systems, in_groups(lines, 6 * clients))
            return comparison(report, {"Over CTranslate2": "CTranslate2"}, columns)

        ours = ["-m", "specdec", "serve", T5_BASE, "--port", 0, "--threads", THREADS, *INT8.split()]
        with converted_for_ctranslate2(T5_BASE) as folder, ExitStack() as stack:
            commands = {
                "`specdec serve`": [*ours, "--device", "cpu"],
                "with `--drafter none`": [*ours, "--device", "cpu", "--drafter", "none"],
                "CTranslate2": [SCRIPTS / "benchmark_peer.py", "serve", T5_BASE, folder, THREADS],
            }
            urls = {name: stack.enter_context(_served(own)) for name, own in commands.items()}
            tables = [table(clients, self._lines(NEWS, n)) for clients, n in CLIENTS.items()]
        return markdown([row for rows in tables for row in rows])

    def features(self) -> str:
        return markdown(Features(self.corpora, self.work, self.quick).rows())

    def shapes(self) -> str:
        return markdown(shape_rows(self.quick))

    def fairseq(self) -> str:
        corpus, work = self.work / "multi30k", self.work / "fairseq"
        corpus.mkdir(exist_ok=True)
        for name in CAPTIONS:
            lines = self._lines(name, 500 if "test" in name else 64)
            (self.work / name).write_text("".join(f"{line}\n" for line in lines), "utf-8")
        recipes, shared = SCRIPTS / "recipes", ["--corpus", corpus, "--work", work]
        # At this size, the recipe uses the vocabulary of the pair that ships.
        prepare = [recipes / "multi30k.sh", *shared, "--size", "base", "--until", "prepare"]
        decode = [sys.executable, recipes / "evaluate.py", "decode", *shared, "--target", "de"]
        decode += ["--block-sizes", "8", "--betas", "5", "--taus", "1", "--rounds", "2"]
        decode += ["--drafter", PAIR / "drafter.pt", "--", work / "data-bin", "--cpu"]
        decode += ["--path", PAIR / "verifier.pt", "--remove-bpe=sentencepiece"]
        settings = {"OMP_NUM_THREADS": str(THREADS), "VIRTUAL_ENV": sys.prefix}
        for command in (prepare, decode):
            subprocess.run(list(map(str, command)), env=os.environ | settings, check=True)
        return (work / "results.md").read_text("utf-8").split("\n\n", 1)[1].strip()

    def launches(self) -> str:
        rows = []
        for work, (model, drafter, text, count, options) in LAUNCHES.items():
            with patch.dict(os.environ, SPECDEC_SIMULATE_GPU="1"):
                plain = load(model, "none", "float32")
            lines = self._lines(text, count)
            turns = in_groups(lines, 1) if options.batch_size == 1 else [lines]
            baseline = count_launches(Ours(plain, options), turns)
            drafted = count_launches(Ours(plain.with_drafter(drafter), options), turns)
            rows += [
                {"Work": work, "Drafts": "no"} | launch_row(baseline, baseline),
                {"Work": "", "Drafts": "yes"} | launch_row(drafted, baseline),
            ]
        return markdown(rows)

    def _lines(self, name: str, count: int) -> list[str]:
        lines = (self.corpora / name).read_text("utf-8").split("\n")
        return lines[: QUICK_INPUTS if self.quick else count]

    def _bench(self, model: str, count: int, flags: str, *more: object) -> Json:
        """The report of `specdec bench`. It is kept, as several tables may read it."""
        count, text = QUICK_INPUTS if self.quick else count, ARTICLES if model == BART else NEWS
        path = self.work / (re.sub(r"\W+", "-", f"{model} {count} {flags}") + ".json")
        if not (path.exists() and path.stat().st_size):
            inputs = ["-i", self.corpora / text, "--limit", count, "--json", path, *more]
            _specdec(
                "bench", model, *inputs, "--device", "cpu", "--threads", THREADS, *flags.split()
            )
        return json.loads(path.read_bytes())

    def _headline(self) -> dict[str, Json]:
        return {
            work: self._bench(model, count, f"{flags} --peers ctranslate2")
            for work, (model, count, flags) in HEADLINE.items()
        }

    def _headline_rows(self) -> list[Row]:
        over, rows = {"Over plain decoding": PLAIN, "Over CTranslate2": "ctranslate2"}, []
        for work, report in self._headline().items():
            _, auto, peer = (_bench_row(report, system, over) for system in report["systems"])
            del auto["System"]
            rows.append({"Model and task": work} | auto | {"CTranslate2 = plain": peer["= plain"]})
        return rows

    def _beams(self) -> Json:
        flags = f"{DE} --beam 4 --beta 3 --tau 1 --peers transformers ctranslate2"
        return self._bench(T5_BASE, 24, flags, "-r", self.corpora / GERMAN_NEWS)


def _specdec(*words: object) -> None:
    if code := specdec_command(list(map(str, words))):
        sys.exit(code)


def _bench_row(report: Json, system: Json, over: dict[str, str]) -> Row:
    quality, gains = system["quality"], system["speed_up_over"]
    return {
        "System": title(system),
        **({quality["name"]: number(quality["score"])} if quality else {}),
        "= plain": f"{system['equal_to_greedy']}/{report['settings']['inputs']}",
        "Tokens per pass": number(system["tokens_per_pass"]),
        "Seconds": number(system["seconds"], 1),
    } | {heading: ratio(gains.get(name, {}).get("ratio")) for heading, name in over.items()}


@contextmanager
def _served(arguments: list[object]) -> Iterator[str]:
    """Start a Python program that serves, and give the URL that it names on stderr."""
    command = [sys.executable, *map(str, arguments)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        assert server.stderr
        try:
            yield next(m[0] for line in server.stderr if (m := re.search(r"http://127\S+", line)))
        finally:
            server.terminate()
            print(server.stderr.read(), end="", file=sys.stderr)


def _crowd(url: str, clients: int, lines: list[str]) -> Measurement:
    """The outputs are the seconds that each request took."""

    def ask(line: str) -> tuple[float, int]:
        began, body = time.perf_counter(), {"model": T5_BASE, "prompt": TO_GERMAN + line}
        answer = requests.post(f"{url}/v1/completions", json=body | {"max_tokens": 200}).json()
        return time.perf_counter() - began, answer["usage"]["completion_tokens"]

    with ThreadPoolExecutor(clients) as pool:
        seconds, tokens = zip(*pool.map(ask, lines), strict=True)
    return Measurement(list(seconds), sum(tokens))
