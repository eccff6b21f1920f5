"""Run inputs through the loop a window at a time, and give the results back in order."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice

from specdec.decoding.logit_rules import LogitRules
from specdec.decoding.loop import FinishReason, Row
from specdec.engine.models import Models
from specdec.engine.prepare import Preparer
from specdec.errors import out_of_memory_advice
from specdec.text.inputs import Input

# Inputs are sorted by length within a window of this many batches, which bounds memory.
_BATCHES_PER_WINDOW = 32


@dataclass(frozen=True, kw_only=True)
class Result:
    """The output for one input."""

    text: str
    # No start token. A forced first token and an emitted EOS are in.
    token_ids: list[int]
    # The verifier's, one a token: natural logarithms, before the logit rules.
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

    def run(
        self, inputs: Iterable[Input], on_finish: Callable[[], object] = lambda: None
    ) -> Iterator[Result]:
        """`on_finish` is called as each input is done, which may be long before its turn."""
        batch_size = self._loop.batch_size
        window_size = 1 if batch_size == 1 else batch_size * _BATCHES_PER_WINDOW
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
        """Each input's place in the window and its result, as they finish."""
        prepared = [self._preparer.prepare(given) for given in window]
        yield from ((place, _blank_result()) for place, task in enumerate(prepared) if not task)
        tasks = [(place, task) for place, task in enumerate(prepared) if task]
        sources, rules = [task.source for _, task in tasks], [task.rules for _, task in tasks]
        for row in self._decode(sources, rules):
            place, task = tasks[row.index]
            assert row.finish_reason
            yield (
                place,
                Result(
                    text=self._tokenizer.decode(row.tokens[1:]),
                    token_ids=row.tokens[1:],
                    log_probs=row.log_probs,
                    passes=row.passes,
                    finish_reason=row.finish_reason,
                    source_truncated=task.truncated,
                ),
            )

    def _decode(self, sources: list[list[int]], rules: list[LogitRules]) -> Iterator[Row]:
        with out_of_memory_advice("lower --batch-size or --max-source-tokens"):
            yield from self._loop.run(sources, rules)


def _blank_result() -> Result:
    return Result(
        text="", token_ids=[], log_probs=[], passes=0, finish_reason="eos", source_truncated=False
    )
