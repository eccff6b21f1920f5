"""Each feature beside its peer, on a small and a large input."""

import os
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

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
from sentencepiece import SentencePieceProcessor

from specdec import Generator
from specdec.evaluation.harness import Measurement, System, in_groups, run_experiment
from specdec.evaluation.harness.worker import converted_for_ctranslate2, in_own_process
from specdec.evaluation.markdown import Row, number, ratio

# What a Generator makes of a turn's inputs: lists of words, or of log-probabilities.
Feature = Callable[[Generator, Any], list[list]]
# Articles of this many words fit the model whole. The peer cannot split a longer one.
_LONGEST_ARTICLE = 600
_PROGRAMS = Path(sys.executable).parent


@dataclass(frozen=True)
class Features:
    corpora: Path
    work: Path
    quick: bool

    def rows(self) -> list[Row]:
        return [*self._translation(), *self._summaries(), *self._commands(), *self._fairseq()]

    def _translation(self) -> Iterator[Row]:
        def generate(model: Generator, lines: list[str]) -> list[list]:
            return [each.text.split() for each in model.generate(lines, target_lang="de")]

        def translate(model: Generator, lines: list[str]) -> list[list]:
            text = "\n\n".join(map(" ".join, in_paragraphs(lines)))
            return [model.translate(text, target_lang="de").text.split()]

        def rescore(model: Generator, pairs: list[tuple[str, str]]) -> list[list]:
            return [each.log_probs for each in model.rescore(*zip(*pairs, strict=True))]

        def asking(method: str) -> Callable[[list[str]], tuple]:
            return lambda lines: (method, [TO_GERMAN + line for line in lines], {})

        def scoring(pairs: list[tuple[str, str]]) -> tuple:
            return "rescore", pairs, {}

        lines, german = self._last(NEWS, 400), self._last(GERMAN_NEWS, 400)
        pairs = [(TO_GERMAN + line, other) for line, other in zip(lines, german, strict=True)]
        singly, files = in_groups(lines[:16], 1), in_groups(lines, 200)
        with _beside_ctranslate2(T5_BASE) as row:
            yield row("`generate`", "a sentence", generate, asking("generate"), singly)
            yield row("", "200 sentences", generate, asking("generate"), files)
            paragraphs = in_groups(lines[:24], 3)
            yield row("`translate`", "3 sentences", translate, asking("generate"), paragraphs)
            yield row("", "200 sentences", translate, asking("generate"), files)
            yield row(
                "`rescore`", "a pair", rescore, scoring, in_groups(pairs[:32], 1), drafts=False
            )
            yield row("", "200 pairs", rescore, scoring, in_groups(pairs, 200), drafts=False)
            stream = partial(_stream, target_lang="de")
            yield row("`stream`", "a sentence", stream, asking("stream"), singly)

    def _summaries(self) -> Iterator[Row]:
        def summarize(model: Generator, texts: list[str]) -> list[list]:
            with ThreadPoolExecutor(len(texts)) as callers:
                return [each.text.split() for each in callers.map(model.summarize, texts)]

        def streaming(texts: list[str]) -> tuple:
            return "stream", texts, rules | {"target_prefix": ["<s>"]}

        def generating(texts: list[str]) -> tuple:
            return "generate", texts, rules | {"target_prefix": [["<s>"]] * len(texts)}

        # The checkpoint's rules, which also force the first token.
        rules = {"min_decoding_length": 55, "max_decoding_length": 141, "no_repeat_ngram_size": 3}
        articles = [a for a in self._last(ARTICLES, 200) if len(a.split()) <= _LONGEST_ARTICLE]
        singly = in_groups(articles[:3], 1)
        with _beside_ctranslate2(BART) as row:
            yield row("", "an article", _stream, streaming, singly)
            yield row("`summarize`", "an article", summarize, generating, singly)
            yield row("", "8 articles at once", summarize, generating, in_groups(articles[-16:], 8))

    def _commands(self) -> Iterator[Row]:
        specdec, lines = _PROGRAMS / "specdec", self._last(NEWS, 1000)
        ours = [specdec, "generate", T5_SMALL, "--target-lang", "de", "--dtype", "int8"]
        ours += ["--device", "cpu"]
        with converted_for_ctranslate2(T5_SMALL) as folder:
            peer = [sys.executable, SCRIPTS / "benchmark_peer.py", "generate", T5_SMALL, folder]
            commands = ours, [*ours, "--drafter", "none"], [*peer, THREADS, TO_GERMAN]
            systems = [partial(_command, command) for command in commands]
            yield _row("`specdec generate`, whole", "a line", systems, in_groups(lines[:3], 1))
            yield _row("", "1,000 lines", systems, [lines])
        for name, count in (("`specdec score`, whole", 10), ("", 3000)):
            references = self._last(GERMAN_NEWS, count)
            (path := self.work / "references.de").write_text("\n".join(references), "utf-8")
            scorers = [specdec, "score", "-r"], [_PROGRAMS / "sacrebleu"]
            systems = [
                partial(_scored, [*each, path, "--metrics", "bleu", "chrf"]) for each in scorers
            ]
            yield _row(name, f"{count:,} lines", systems, [references[::-1]] * 3, "sacreBLEU", 0)

    def _fairseq(self) -> Iterator[Row]:
        encode = SentencePieceProcessor(str(PAIR / "sentencepiece.bpe.model")).encode_as_pieces
        for name, count in (("`fairseq-generate`, whole", 10), ("", 1000)):
            data = self.work / f"captions-{count}"
            data.mkdir(exist_ok=True)
            for file in CAPTIONS[4:]:
                language = Path(file).suffix
                shutil.copy(PAIR / f"dict{language}.txt", data)
                pieces = (" ".join(encode(line)) + "\n" for line in self._last(file, count))
                (data / f"test.en-de{language}").write_text("".join(pieces), "utf-8")
            stock = [_PROGRAMS / "fairseq-generate", data, "--path", PAIR / "verifier.pt", "--cpu"]
            stock += ["--dataset-impl", "raw", "--batch-size", 64, "--beam", 5]
            ours = [*stock, "--user-dir", SCRIPTS.parent / "fairseq_plugins", "--task", "specdec"]
            systems = [partial(_hypotheses, command) for command in (ours, stock)]
            yield _row(name, f"{count:,} lines", systems, [[]] * 2, "fairseq", 0)

    def _last(self, name: str, count: int) -> list[str]:
        """The other tables take the first lines."""
        lines = (self.corpora / name).read_text("utf-8").strip().split("\n")
        return lines[-(4 * QUICK_INPUTS if self.quick else count) :]


@contextmanager
def _beside_ctranslate2(model: str) -> Iterator[Callable[..., Row]]:
    def row(
        name: str,
        given: str,
        feature: Feature,
        asked: Callable[[Any], tuple],
        turns: list,
        drafts: bool = True,
    ) -> Row:
        def ours(generator: Generator, turn: Any) -> Measurement:
            return Measurement.of(feature(generator, turn))

        systems: list[System] = [
            partial(ours, auto),
            partial(ours, plain),
            lambda turn: peer(asked(turn)),
        ]
        return _row(name, given, systems if drafts else systems[::2], turns)

    auto = load(model)
    plain = auto.with_drafter("none")
    with (
        converted_for_ctranslate2(model) as folder,
        in_own_process("CTranslate2", "benchmark_peer:system", model, folder, THREADS) as peer,
    ):
        yield row


def _row(
    name: str,
    given: str,
    systems: Sequence[System],
    turns: list,
    peer: str = "CTranslate2",
    warm_up: int = 1,
) -> Row:
    """The systems are ours, then ours without drafts if it has any, and then the peer."""
    ours, *plain, theirs = run_experiment(dict(enumerate(systems)), turns, warm_up=warm_up).values()
    return {
        "Feature": name,
        "Input": given,
        "Seconds": number(ours.seconds / len(turns), 3),
        "Over plain decoding": ratio(ours.speed_up(plain[0]) if plain else None),
        "Peer": peer,
        "Over the peer": ratio(ours.speed_up(theirs)),
    }


def _stream(model: Generator, texts: list[str], **options: Any) -> list[list]:
    return ["".join(model.stream(text, **options)).split() for text in texts]


def _output(command: list[Any], lines: list[str]) -> list[str]:
    given = "".join(f"{line}\n" for line in lines).encode()
    settings = os.environ | {"OMP_NUM_THREADS": str(THREADS)}
    done = subprocess.run(list(map(str, command)), input=given, env=settings, capture_output=True)
    if done.returncode:
        sys.exit(done.stderr.decode())
    return done.stdout.decode().splitlines()


def _command(command: list[Any], lines: list[str]) -> Measurement:
    return Measurement.of(list(map(str.split, _output(command, lines))))


def _scored(command: list[Any], lines: list[str]) -> Measurement:
    _output(command, lines)
    return Measurement.of(list(map(str.split, lines)))


def _hypotheses(command: list[Any], _: object) -> Measurement:
    return Measurement.of([line.split()[2:] for line in _output(command, []) if line[:2] == "H-"])
