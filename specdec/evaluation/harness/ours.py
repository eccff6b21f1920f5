"""specdec as a system of the harness."""

import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from typing import Any

from specdec.api import Generator
from specdec.errors import unlogged
from specdec.evaluation.harness import Measurement, Setup
from specdec.io.reading import Input
from specdec.kernels.threads import thread_limit, threads_under
from specdec.loaders.opening import commit_of, open_verifier
from specdec.options import Options, TextFiles
from specdec.preprocess import Source, decoding_settings

logger = logging.getLogger(__name__)

# An engine's first dozen runs are checked, and a one-pass decode has only two of them.
_MOST_TRIES = 12


class Ours:
    """Decodes texts or token ids. If the options give no batch size, a turn is one batch."""

    def __init__(self, generator: Generator, options: Options) -> None:
        self.generator, self.options = generator, options.seeded()

    def __call__(
        self, inputs: Sequence[str | Input | Source | list[int]], is_timed: bool = True
    ) -> Measurement:
        options = replace(self.options, batch_size=self.options.batch_size or len(inputs))
        given = [Source(x, number=n) if isinstance(x, list) else x for n, x in enumerate(inputs)]

        def decoding() -> Callable[[], list[Any]]:
            with unlogged():  # every turn would repeat the same warnings
                job = self.generator.submit(given, options, cuts=True)
            return lambda: list(job.in_order())

        finished, cost = (
            timed(self.generator, decoding) if is_timed else (decoding()(), Measurement())
        )
        outputs = [each.outputs[0].tokens for each in finished]
        lengths = [each.accepted_lengths for each in finished]
        passes = sum(map(len, lengths))
        cost.add(Measurement.of(outputs, accepted_lengths=lengths, passes=passes))
        return cost


def timed(
    generator: Generator, prepare: Callable[[], Callable[[], Any]]
) -> tuple[Any, Measurement]:
    """Time the function that `prepare` returns. Returns its result, and where the time went.

    A CUDA graph is recorded once in a model's life, so work that recorded one is timed again.
    """
    for _ in range(_MOST_TRIES):
        work, recorded = prepare(), generator.graphs_recorded
        generator.take_times()
        began = time.perf_counter()
        result = work()
        seconds = time.perf_counter() - began
        if generator.graphs_recorded == recorded:
            break
    else:
        logger.warning("a timing includes recording CUDA graphs, as new shapes kept coming")
    parts = asdict(generator.take_times())
    passes = parts.pop("passes")
    return result, Measurement(turn_seconds=[seconds], batch_passes=passes, parts=parts)


def load(setup: Setup, drafter: str) -> Ours:
    checkpoint = open_verifier(setup.model, setup.text_files, setup.commit)
    generator = Generator.open(checkpoint, drafter, setup.device, setup.dtype, setup.threads)
    return Ours(generator, replace(setup.options, batch_size=None))


def setup_like(
    generator: Generator,
    model: str,
    options: Options,
    threads: int | None = None,
    text_files: TextFiles | None = None,
) -> Setup:
    """The setup under which another system does this Generator's work. It loads no weights."""
    checkpoint, backend = generator.checkpoint, generator.backend
    with unlogged():
        rules = generator.logit_rules(options.without_drafts())
    return Setup(
        model,
        str(backend.device),
        backend.precision_name,
        threads or threads_under(thread_limit()),
        options,
        rules,
        text_files or TextFiles(),
        decoding_settings(options, checkpoint.beam_defaults).beams,
        commit_of(checkpoint),
    )
