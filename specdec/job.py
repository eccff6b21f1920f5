"""A job: inputs on their way through the engine, with results, progress and cancel."""

import math
from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import closing, contextmanager
from dataclasses import replace
from itertools import count, islice

from specdec.checks import in_order
from specdec.decoding.request import Request
from specdec.drafters.choice import DrafterChoice
from specdec.engine.engine import Engine
from specdec.errors import SpecDecError, option, out_of_memory_advice
from specdec.io.reading import Input
from specdec.postprocess import Result, Scored, Trace, settled_text, spelled_trace
from specdec.preprocess import Preprocessor, Source

# Inputs are read and sorted by length in windows of this many batches, up to this many requests.
_BATCHES_A_WINDOW, _LARGEST_WINDOW = 32, 16384
_RESCORED_WINDOW = 1024
_LOWER_SOURCE, _SMALLER_DTYPE = option("max_source_tokens"), f"or use a smaller {option('dtype')}"
_MEMORY_ADVICE = (
    f"lower {_LOWER_SOURCE}, {option('max_new_tokens')} or {option('beam')}, {_SMALLER_DTYPE}"
)

# A text, a text with options of its own, or token ids.
Inputs = Iterable[str | Input | Source]
OnError = Callable[[SpecDecError], object]


class Finished:
    """A decoded input, or one of its samples. The text is made only when it is asked for."""

    def __init__(self, index: int, source: Source, request: Request, call: Preprocessor) -> None:
        # `index` is the place in the job's order, where each sample counts.
        self.index, self.source, self.sample = index, source, request.sample
        # The n-best list as token ids, and how many tokens each pass added.
        self.outputs, self.accepted_lengths = request.outputs, request.accepted_lengths
        self._request, self._call = request, call

    def results(self) -> list[Result]:
        request, tokenizer = self._request, self._call.tokenizer
        return [
            Result(
                text=(text := tokenizer.decode(output.tokens)),
                token_ids=list(output.tokens),
                log_probs=list(output.log_probs),
                passes=request.passes,
                finish_reason=output.finish_reason,
                source_truncated=request.source_truncated,
                warnings=in_order(self._call.warnings(self.source.given, request, output, text)),
                tokens=tokenizer.pieces(output.tokens),
                score=math.fsum(output.log_probs) if output.score is None else output.score,
                accepted_lengths=list(request.accepted_lengths),
            )
            for output in request.outputs
        ]

    def trace(self) -> Trace:
        """Empty unless the job was submitted with `traces`."""
        return spelled_trace(self._request, self._call.tokenizer.decode)


class Progress:
    """Counts the work as it goes, and can cancel it. Several jobs may share a Progress."""

    def __init__(self, on_finish: Callable[[Finished], object] = lambda _: None) -> None:
        """`on_finish` is called on the thread that reads the job's results."""
        # Numbers of outputs. `total` grows as inputs are read.
        self.done = self.total = 0
        self.source_tokens = self.output_tokens = self.passes = 0
        self._on_finish, self._is_cancelled = on_finish, False
        self._cancellers: set[Callable[[], None]] = set()

    def cancel(self) -> None:
        """Any thread may call this. Whoever reads the results then gets `CancelledError`."""
        self._is_cancelled = True
        for cancel in list(self._cancellers):
            cancel()

    def check(self) -> None:
        if self._is_cancelled:
            raise CancelledError

    @contextmanager
    def _running(self, engine: Engine, requests: Collection[Request]) -> Iterator[None]:
        """Within the block, `cancel` stops these requests before their next pass."""
        self._cancellers.add(cancel := lambda: engine.cancel(*requests))
        try:
            self.check()
            yield
        finally:
            self._cancellers.discard(cancel)

    def _count(self, finished: Finished) -> Finished:
        self.done += len(finished.outputs)
        self.source_tokens += 0 if finished.sample else len(finished.source.tokens)
        self.output_tokens += sum(len(output.tokens) for output in finished.outputs)
        self.passes += len(finished.accepted_lengths)
        self._on_finish(finished)
        return finished


class Job:
    """From `Generator.submit`. Iterate over it for each `Result`, in the order of the inputs.

    Passes run only while results are being read, and a job's results can be read once.
    """

    def __init__(
        self,
        engine: Callable[[], Engine],
        drafter: DrafterChoice,
        call: Preprocessor,
        inputs: Inputs,
        progress: Progress | None = None,
        on_error: OnError | None = None,
    ) -> None:
        self._engine, self._drafter, self._call, self._on_error = engine, drafter, call, on_error
        self.progress = progress or Progress()
        sources = _sources(inputs, call, drafter, self.progress, on_error)
        # A bad input in a list fails now, before any work is done.
        self._sources = iter(list(sources)) if isinstance(inputs, Sequence) else sources

    def with_inputs(self, inputs: Inputs) -> "Job":
        """A job for more inputs, with the same options, seed, progress and batch size."""
        return Job(self._engine, self._drafter, self._call, inputs, self.progress, self._on_error)

    def cancel(self) -> None:
        self.progress.cancel()

    @property
    def batch_size(self) -> int:
        """The option or its default, or less if memory has run out."""
        return self._engine().budget.batch_size(self._call.settings)

    @property
    def batch_tokens(self) -> int:
        return self._engine().budget.batch_tokens(self._call.settings)

    def __iter__(self) -> Iterator[Result]:
        with closing(self.in_order()) as ordered:
            for finished in ordered:
                yield from finished.results()

    def in_order(self) -> Generator[Finished, None, None]:
        early: dict[int, Finished] = {}
        turn = 0
        with closing(self.as_finished()) as as_finished:
            for finished in as_finished:
                early[finished.index] = finished
                while turn in early:
                    yield early.pop(turn)
                    turn += 1

    def as_finished(self) -> Generator[Finished, None, None]:
        """The job keeps nothing that it has yielded, so kept states do not pile up."""
        call, indices = self._call, count()
        samples, batch_size = call.options.num_samples or 1, self.batch_size
        size = 1 if batch_size == 1 else min(batch_size * _BATCHES_A_WINDOW, _LARGEST_WINDOW)
        while window := {
            call.request(source, sample): (next(indices), source)
            for source in islice(self._sources, max(size // samples, 1))
            for sample in range(samples)
        }:
            engine, failed = self._engine(), set[int]()
            with self.progress._running(engine, window), closing(engine.run(window)) as ended:
                for request in ended:
                    self.progress.check()
                    index, source = window.pop(request)
                    finished = Finished(index, source, self._checked(request, failed), call)
                    yield self.progress._count(finished)

    def pieces(self) -> Generator[str, None, Result]:
        """The text of a job with one output, as passes accept it. Submit it with `streams`."""
        [source], engine, decode = self._sources, self._engine(), self._call.tokenizer.decode
        request, sent = self._call.request(source), ""
        with (
            self.progress._running(engine, [request]),
            out_of_memory_advice(_MEMORY_ADVICE),
            closing(engine.stream(request)) as passes,
        ):
            for _ in passes:
                self.progress.check()
                if outputs := request.outputs:
                    text = decode(outputs[0].tokens)
                else:
                    text = settled_text(decode(request.tokens[1:]))
                # A request that starts again falls behind what was sent, and then catches up.
                if len(text) > len(sent) and text.startswith(sent):
                    yield text[len(sent) :]
                    sent = text
        if request.restarts and not text.startswith(sent):  # rounding may depend on the batch
            raise SpecDecError("the output changed when it had to be decoded again; try once more")
        return self.progress._count(Finished(0, source, request, self._call)).results()[0]

    def scores(self, targets: Iterable[str]) -> Iterator[Scored]:
        """Decode nothing, but score these outputs, one for each input."""
        pairs = (self._call.pair(*each) for each in zip(self._sources, targets, strict=True))
        while window := list(islice(pairs, _RESCORED_WINDOW)):
            self.progress.check()
            with out_of_memory_advice(f"lower {_LOWER_SOURCE}, {_SMALLER_DTYPE}"):
                found = self._engine().rescore([pair for pair, _ in window])
            for (pair, cut), log_probs in zip(window, found, strict=True):
                self.progress.done += 1
                yield Scored(token_ids=pair.target[1:], log_probs=log_probs, source_truncated=cut)

    def _checked(self, request: Request, failed: set[int]) -> Request:
        """Raise the request's error, or with `on_error` report it and give empty outputs."""
        try:
            with out_of_memory_advice(_MEMORY_ADVICE):
                request.check()
            return request
        except SpecDecError as error:
            if not self._on_error:
                raise
            if request.number not in failed:  # the input's other samples may fail too
                self._on_error(SpecDecError(f"{request.label}: {error.message}"))
            failed.add(request.number)
            return replace(request, source=[])


def _sources(
    inputs: Inputs,
    call: Preprocessor,
    drafter: DrafterChoice,
    progress: Progress,
    on_error: OnError | None,
) -> Iterator[Source]:
    for number, given in enumerate(inputs):
        progress.check()
        progress.total += call.options.outputs_each
        if not isinstance(given, Input | Source):
            given = Input(f"input {number + 1}", given, number=number)
        try:
            if given.hint:
                drafter.check_hint(call.options)
            source = call.source(given)
        except SpecDecError as error:
            if not on_error:
                raise
            on_error(error)
            source = Source([], number=given.number, label=given.label)
        yield source
