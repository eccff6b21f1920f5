"""Run inputs through the loop a window at a time, and give the results back in order."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice

from specdec.decoding.loop import FinishReason, Row
from specdec.engine.models import Models
from specdec.engine.prepare import Preparer
from specdec.errors import out_of_memory_advice
from specdec.text.inputs import Input

# Inputs are sorted by length within a window of this many batches, which bounds memory.
_BATCHES_PER_WINDOW = 32


@dataclass(frozen=True, kw_only=True)
class Result:
    """The output for one input, or one of its samples."""

    text: str
    # No start token. A forced first token and an emitted EOS are in.
    token_ids: list[int]
    # The verifier's, one a token: natural logarithms, before the logit rules and the temperature.
    log_probs: list[float]
    # Verifier passes.
    passes: int
    # "length" also where the limit forced the EOS.
    finish_reason: FinishReason
    source_truncated: bool


class Job:
    """One call's options, applied to any number of inputs."""

    def __init__(self, models: Models, preparer: Preparer) -> None:
        self._tokenizer = models.checkpoint.tokenizer
        self._preparer = preparer
        self._loop = models.loop(preparer.options)
        self._inputs_read = 0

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
                on_finish()
                early[place] = result
                while next_place in early:
                    yield early.pop(next_place)
                    next_place += 1

    def _run_window(self, window: list[Input]) -> Iterator[tuple[int, Result]]:
        """Each result and its place among the window's, as they finish."""
        first, samples = self._inputs_read, self._loop.samples
        self._inputs_read += len(window)
        tasks = []
        for place, task in enumerate([self._preparer.prepare(given) for given in window]):
            if task:
                tasks.append((place, task))
            else:
                yield from ((place * samples + each, _blank_result()) for each in range(samples))
        sources, rules = [task.source for _, task in tasks], [task.rules for _, task in tasks]
        with out_of_memory_advice("lower --batch-size or --max-source-tokens"):
            for row in self._loop.run(sources, rules, [first + place for place, _ in tasks]):
                place, task = tasks[row.index]
                yield place * samples + row.sample, self._result(row, task.truncated)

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


def _blank_result() -> Result:
    return Result(
        text="", token_ids=[], log_probs=[], passes=0, finish_reason="eos", source_truncated=False
    )
