"""Time candidate settings on a text, choose among them, and report in Markdown tables."""

import logging
import shlex
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from typing import NamedTuple

import torch
from tqdm import tqdm

from specdec.api import Generator
from specdec.errors import SpecDecError, unlogged
from specdec.evaluation.harness import MIN_SPEED_UP, Measurement, in_groups, run_experiment
from specdec.evaluation.harness.ours import Ours
from specdec.evaluation.markdown import Row, markdown, number, ratio, settings_given
from specdec.evaluation.metrics import Yardstick
from specdec.evaluation.tuning.forecast import Forecast, per_pass
from specdec.hardware import cpu_name
from specdec.io.reading import Input
from specdec.options import Options

logger = logging.getLogger(__name__)

# None means the adaptive draft length. Blocks of 5 and 11 fill a CPU kernel's tiles exactly.
_USUAL_BLOCK_SIZES = (1, 2, 3, 5, 8, 11, None)
# The values of beta and tau to try, from the strictest to the most lenient.
_RELAXED_SETTINGS = ((2, 0.25), (2, 0.5), (3, 1.0), (3, 2.0), (5, 3.0), (5, 5.0))
# On fewer lines than this, noise alone moves BLEU by more than the usual budgets.
_MIN_LINES = 300
# A turn keeps its batch full for most of its time: a draining batch would overstate the speed-up.
_BATCHES_A_TURN = 6


class Setting(NamedTuple):
    drafter: str
    block_size: int | None = None
    beta: int = 1
    tau: float | None = None
    only_openings: bool = False


PLAIN = Setting("none")
Times = Mapping[Setting, Measurement]


class Tuning:
    """Checks the drafters and the text, and then loads the verifier."""

    def __init__(
        self,
        plain: Generator,
        drafters: Sequence[str],
        options: Options,
        block_sizes: Sequence[int] | None,
        inputs: Sequence[Input],
        timed_lines: int,
        progress: Callable[[int, str], tqdm],
    ) -> None:
        self.plain, self.options, self._progress = plain, options.seeded(), progress
        self.batch_size = options.batch_size or 1
        self.auto = plain.with_drafter("auto")
        self.sample = [given for given in inputs if given.text.strip()][:timed_lines]
        with unlogged():  # tokenizing gives the same warnings
            in_auto = list(self.auto.drafters_for(self.sample, options.without_drafts()))
        names = [name for each in drafters for name in (in_auto if each == "auto" else [each])]
        self._drafted = {name: plain.with_drafter(name) for name in names if name != "none"}
        # A block must leave room for the verifier's token.
        with unlogged():  # tokenizing gives the same warnings
            room = plain.logit_rules(options.without_drafts()).max_new_tokens - 1
        self.candidates: list[Setting] = []
        for name, generator in self._drafted.items():
            for named in block_sizes or []:
                generator.drafter.check(replace(options, block_size=named))
            most = generator.drafter.max_block_size or sys.maxsize
            usual = dict.fromkeys(size and min(size, most) for size in _USUAL_BLOCK_SIZES)
            sizes = sorted(set(block_sizes)) if block_sizes else usual
            self.candidates += [Setting(name, size) for size in sizes if (size or 0) <= room]
        if (largest := max(block_sizes or [1])) > room:
            raise _too_short(largest)
        self._sources = plain.tokenize(inputs, options.without_drafts(), cuts=True)
        # As text, since a tokenized source would keep its logit rules under every setting.
        self._timed = [source.given for source in self._sources if source.tokens][:timed_lines]
        if not self._timed:
            raise SpecDecError("the input has no text to time")
        plain.load_weights()

    def run(
        self, yardstick: Yardstick, max_drop: float | None, suggestion: str | None = None
    ) -> Iterator[str]:
        """Yield the report one paragraph at a time. The last one gives the flags to use.

        `suggestion` is to train a drafter. It is left out if a trained one was timed.
        """
        times, forecasts = self.measure()
        yield self._signature()
        yield _cost_table(times)
        yield markdown(
            [
                {"drafter": name, "alpha": number(own.alpha), "c": number(own.cost_ratio, 3)}
                for name, own in forecasts.items()
            ]
        )
        yield markdown([speed_row(c, times, forecasts[c.drafter]) for c in self.candidates])
        best = _fastest(self.candidates, times)
        if max_drop is not None:
            fixed = [c for c in self.candidates if c.drafter == best.drafter and c.block_size]
            metric, scores = self._score_relaxed(_fastest(fixed, times), yardstick, max_drop)
            allowed = [s for s in scores if s != PLAIN and scores[PLAIN] - scores[s] <= max_drop]
            if allowed:
                times = self._time([best, *allowed])
                relaxed = _fastest(allowed, times)
                best = relaxed if times[relaxed].speed_up(times[best]) >= MIN_SPEED_UP else best
            yield _quality_table(metric, scores, times, len(self._sources))
        members = chain.from_iterable(each.drafter.members for each in self._drafted.values())
        if suggestion and not any(member.reads_states for member in members):
            yield suggestion
        yield self._advice(best, times[best].speed_up(times[PLAIN]))

    def measure(self) -> tuple[Times, dict[str, Forecast]]:
        """Time the candidates, and the two settings that each drafter's forecast needs."""
        needed = {n: (Setting(n, 1), Setting(n, 1, only_openings=True)) for n in self._drafted}
        times = self._time([*chain(*needed.values()), *self.candidates])
        forecasts = {n: Forecast(times[PLAIN], times[a], times[b]) for n, (a, b) in needed.items()}
        if any(own.one_token.tokens == len(self._timed) for own in forecasts.values()):
            raise _too_short(1)
        return times, forecasts

    def _system(self, setting: Setting) -> Ours:
        if setting == PLAIN:
            return Ours(self.plain, self.options.without_drafts())
        drafter, block_size, beta, tau, only_openings = setting
        options = replace(self.options, block_size=block_size, beta=beta, tau=tau)
        if only_openings:
            options = replace(options, max_new_tokens=2, min_new_tokens=0, target_prefix=None)
        return Ours(self._drafted[drafter], options)

    def _time(self, settings: Sequence[Setting]) -> Times:
        size = 1 if self.batch_size == 1 else _BATCHES_A_TURN * self.batch_size
        systems = {setting: self._system(setting) for setting in [PLAIN, *settings]}
        turns = in_groups(self._timed, size)
        with self._progress(len(turns), "batch") as bar:
            return run_experiment(systems, turns, warm_up=self.batch_size, on_turn=bar.update)

    def _score_relaxed(
        self, strict: Setting, yardstick: Yardstick, max_drop: float
    ) -> tuple[str, dict[Setting, float]]:
        """Score greedy decoding, then each relaxed setting until one exceeds the budget.

        If a more lenient setting came back within the budget, that would be luck.
        """

        def score(setting: Setting) -> tuple[str, float]:
            system = self._system(setting)
            # Nothing is timed here, and the text does not depend on the batch.
            size = None if self.batch_size == 1 else self.batch_size
            options = replace(system.options, batch_size=size)
            job = system.generator.submit(self._sources, options, cuts=True)
            texts = [result.text for result in job]
            bar.update()
            return yardstick.of(texts)

        if (lines := len(self._sources)) < _MIN_LINES:
            logger.warning(
                "scores on %d lines are mostly chance: give %d or more", lines, _MIN_LINES
            )
        with self._progress(len(_RELAXED_SETTINGS) + 1, "setting") as bar:
            metric, greedy = score(PLAIN)
            scores = {PLAIN: greedy}
            for beta, tau in _RELAXED_SETTINGS:
                setting = strict._replace(beta=beta, tau=tau)
                with unlogged():  # the first score has already warned about the text
                    _, scores[setting] = score(setting)
                if greedy - scores[setting] > max_drop:
                    break
        return metric, scores

    def _signature(self) -> str:
        plain, device = self.plain, self.plain.backend.device
        hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else cpu_name()
        settings = [hardware, plain.backend.precision_name, f"{plain.threads} threads"]
        settings += settings_given(vars(self.options))
        return f"{plain.checkpoint.name}, timed on {len(self._timed)} lines\n{', '.join(settings)}"

    def _advice(self, best: Setting, speed_up: float) -> str:
        gain = f"{ratio(speed_up)} the speed of plain decoding"
        if speed_up < MIN_SPEED_UP:
            finding = f"Speculation will not pay on this text and machine: at best, it has {gain}."
            finding += " Leave out --lenience." if self.options.lenience else ""
            best = PLAIN
        else:
            rule = self._system(best).options.lossy_rule
            finding = f"The best setting has {gain}{f', with {rule} (lossy)' if rule else ''}."
        if self.batch_size == 1:
            finding += (
                "\nThese flags turn batching off. For whole files, tune with --batch-size 32."
            )
        flags = ["--drafter", best.drafter]
        if best.block_size:
            flags += ["--block-size", str(best.block_size)]
        if best.beta > 1:
            flags += ["--beta", str(best.beta), "--tau", f"{best.tau:g}"]
        flags += ["--batch-size", str(self.batch_size)]
        return f"{finding}\nThe flags to use:\n\n{shlex.join(flags)}"


def _too_short(block_size: int) -> SpecDecError:
    return SpecDecError(
        f"the outputs are too few or too short to time a block of {block_size}: give more "
        "text, a higher --max-new-tokens or a smaller --block-size"
    )


def _fastest(settings: Iterable[Setting], times: Times) -> Setting:
    return max(settings, key=lambda setting: times[setting].tokens_per_second)


def _cost_table(times: Times) -> str:
    plain = per_pass(times[PLAIN], "verify")
    # A drafter such as `copy` does not fill its blocks, so the dearest pass is the fullest.
    costs = {0: plain}
    for setting, own in times.items():
        if (size := setting.block_size) and not setting.only_openings:
            costs[size] = max(costs.get(size, 0), per_pass(own, "verify"))
    table = markdown(
        [
            {"block size": title} | {str(k): number(costs[k] / unit, digits) for k in sorted(costs)}
            for title, unit, digits in (("a pass, in ms", 1e-3, 1), ("over a plain one", plain, 2))
        ]
    )
    share = times[PLAIN].parts["encode"] / times[PLAIN].seconds
    return f"{table}\n\nThe encoder takes {share:.0%} of plain decoding, whatever the drafter."


def speed_row(setting: Setting, times: Times, forecast: Forecast) -> Row:
    own, size = times[setting], setting.block_size
    return {
        "drafter": setting.drafter,
        "block size": str(size or "default"),
        "expected per pass": number(size and forecast.expected_tokens(size)),
        "per pass": number(own.tokens_per_pass),
        "ideal speed-up": ratio(size and forecast.ideal_speed_up(size)),
        "expected": ratio(size and forecast.expected_speed_up(size, own)),
        "measured": ratio(own.speed_up(times[PLAIN])),
    }


def _quality_table(metric: str, scores: Mapping[Setting, float], times: Times, lines: int) -> str:
    """`scores` starts with greedy decoding. `times` has the relaxed settings within the budget."""
    greedy, (_, *relaxed) = scores[PLAIN], scores
    rows = [
        {
            "relaxed (lossy)": f"beta {setting.beta}, tau {setting.tau:g}",
            metric: number(scores[setting]),
            "change": f"{scores[setting] - greedy:+.2f}",
            "in budget": "yes" if (own := times.get(setting)) else "no",
            "per pass": number(own.tokens_per_pass if own else None),
            "measured": ratio(own.speed_up(times[PLAIN]) if own else None),
        }
        for setting in relaxed
    ]
    return (
        f"On {lines} lines, greedy decoding scores {greedy:.2f}. With {relaxed[0].drafter} and "
        f"blocks of {relaxed[0].block_size}:\n\n{markdown(rows)}"
    )
