"""Run inputs through the loop a window at a time, and give the results back in order."""

from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, field
from itertools import islice

from specdec.decoding.rows import FinishReason, Row
from specdec.engine.models import Models
from specdec.engine.prepare import Prepared, Preparer
from specdec.engine.streaming import settled_text
from specdec.engine.traces import Trace, spelled
from specdec.errors import SpecDecError, out_of_memory_advice
from specdec.text.inputs import Input

# Inputs are sorted by length within a window of this many batches, which bounds memory.
_BATCHES_PER_WINDOW = 32
_MEMORY_ADVICE = "lower --max-source-tokens, --max-new-tokens or --beam, or use a smaller --dtype"


@dataclass(frozen=True, kw_only=True)
class Result:
    """The output for one input, or one of its samples or n-best outputs."""

    text: str
    # No start token. A forced first token and an emitted EOS are in.
    token_ids: list[int]
    # The verifier's, one a token: natural logarithms, before the logit rules and the temperature.
    log_probs: list[float]
    # Verifier passes. The default block size goes by the clock, so equal results may differ here.
    passes: int = field(compare=False)
    # "length" also where the limit forced the EOS.
    finish_reason: FinishReason
    source_truncated: bool


class Job:
    """One call's options, applied to any number of inputs."""

    def __init__(
        self,
        models: Models,
        preparer: Preparer,
        on_error: Callable[[str], object] | None = None,
        on_trace: Callable[[str, Trace], object] | None = None,
    ) -> None:
        """With `on_error`, an input that fails gets empty results. `on_trace` gets labels too."""
        self._tokenizer = models.checkpoint.tokenizer
        self._preparer, self._on_error, self._on_trace = preparer, on_error, on_trace
        self._loop = models.loop(preparer.options, traces=on_trace is not None)
        self._outputs_each = preparer.options.outputs_each

    def run(
        self, inputs: Iterable[Input], on_finish: Callable[[], object] = lambda: None
    ) -> Iterator[Result]:
        """`on_finish` is called as each result is done, which may be long before its turn."""
        batch_size = self._loop.batch_size
        rows = 1 if batch_size == 1 else batch_size * _BATCHES_PER_WINDOW
        window_size = max(rows // self._loop.samples, 1)
        remaining = iter(inputs)
        while window := list(islice(remaining, window_size)):
            early: dict[int, Result] = {}
            next_place = 0
            for place, result in self._run_window(window):
                if place < next_place or place in early:  # it was decoded again after an error
                    continue
                on_finish()
                early[place] = result
                while next_place in early:
                    yield early.pop(next_place)
                    next_place += 1

    def stream(self, given: Input) -> Generator[str, None, None]:
        """Pieces that join to the result's text."""
        if not (task := self._preparer.prepare(given)):
            return
        sent = ""
        steps = self._loop.steps([task.source], [task.rules], [given.number])
        with out_of_memory_advice(_MEMORY_ADVICE), closing(steps):
            for row in steps:
                text = self._tokenizer.decode(row.tokens[1:])
                text = text if row.finish_reason else settled_text(text)
                if len(text) > len(sent) and text.startswith(sent):
                    yield text[len(sent) :]
                    sent = text

    def _run_window(self, window: list[Input]) -> Iterator[tuple[int, Result]]:
        """Each result and its place among the window's, as they finish."""
        tasks = {}
        for place, given in enumerate(window):
            if task := self._prepared(given):
                tasks[place] = task
            else:
                yield from self._empty_results(place)
        try:
            yield from self._decode(window, tasks)
        except SpecDecError:
            if not self._on_error:
                raise
            for place, task in tasks.items():  # alone, only the bad ones fail
                try:
                    yield from self._decode(window, {place: task})
                except SpecDecError as error:
                    self._on_error(f"{window[place].label}: {error}")
                    yield from self._empty_results(place)

    def _prepared(self, given: Input) -> Prepared | None:
        try:
            if given.problem:
                raise SpecDecError(given.problem)
            return self._preparer.prepare(given)
        except SpecDecError as error:
            if not self._on_error:
                raise
            self._on_error(str(error))
            return None

    def _decode(
        self, window: list[Input], tasks: dict[int, Prepared]
    ) -> Iterator[tuple[int, Result]]:
        places, numbers = list(tasks), [window[place].number for place in tasks]
        sources, rules = [t.source for t in tasks.values()], [t.rules for t in tasks.values()]
        with out_of_memory_advice(_MEMORY_ADVICE):
            for row in self._loop.run(sources, rules, numbers):
                place = places[row.index]
                if self._on_trace:
                    self._on_trace(window[place].label, spelled(row, self._tokenizer.decode))
                result = self._result(row, tasks[place].truncated)
                yield place * self._outputs_each + row.sample, result

    def _result(self, row: Row, source_truncated: bool) -> Result:
        assert row.finish_reason
        return Result(
            text=self._tokenizer.decode(row.tokens[1:]),
            token_ids=row.tokens[1:],
            log_probs=row.log_probs,
            passes=row.passes,
            finish_reason=row.finish_reason,
            source_truncated=source_truncated,
        )

    def _empty_results(self, place: int) -> Iterator[tuple[int, Result]]:
        for rank in range(self._outputs_each):
            empty = Result(
                text="",
                token_ids=[],
                log_probs=[],
                passes=0,
                finish_reason="eos",
                source_truncated=False,
            )
            yield place * self._outputs_each + rank, empty
