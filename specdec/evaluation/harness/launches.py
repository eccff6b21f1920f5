"""Count a GPU's launches with no GPU. At these sizes, its time goes by its launches.

A launch is a Triton kernel, a PyTorch operator that is no view and no allocation, a transfer, or
the start of a graph. The generator must have been loaded under `SPECDEC_SIMULATE_GPU=1`.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean, median
from typing import Any

from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from specdec.errors import SpecDecError
from specdec.evaluation.harness import Measurement
from specdec.evaluation.harness.ours import Ours
from specdec.evaluation.markdown import Row, number, ratio
from specdec.kernels.fusion import KERNEL
from specdec.model.recording import GRAPH

OUTSIDE = "outside"
_GRAPHS = {"encode": "Encoder", "read": "Drafter's source", "draft": "Draft", "verify": "Verify"}
_FREE = ("empty", "new_empty", "lift_fresh", "_unsafe_view", "detach")


@dataclass
class Launches:
    measurement: Measurement = field(default_factory=Measurement)
    # The launches of each run of "encode", "read" (a drafter's, of its sources), "draft" and
    # "verify". Under OUTSIDE, those of each pass that are in no graph.
    runs: dict[str, list[int]] = field(default_factory=lambda: defaultdict(list))

    @property
    def per_token(self) -> float:
        return sum(map(sum, self.runs.values())) / self.measurement.tokens


def count_launches(system: Ours, turns: Sequence[Sequence[Any]]) -> Launches:
    """The first turn is also run beforehand, as it builds the drafter and its caches."""
    backend, launches = system.generator.backend, Launches()
    if not backend.fusion or backend.device.type != "cpu":
        raise SpecDecError("launches are counted under SPECDEC_SIMULATE_GPU=1, on the CPU")
    backend.fusion.dry_run = lambda *_: None
    try:
        system(turns[0])
        for turn in turns:
            with _Operators(launches.runs) as operators, _Transfers(operators):
                launches.measurement.add(system(turn, is_timed=False))
    finally:
        backend.fusion.dry_run = None
    return launches


def launch_row(own: Launches, baseline: Launches) -> Row:
    """A graph's figure is that of its largest run."""
    outputs = own.measurement.outputs, baseline.measurement.outputs
    equal, outside = sum(a == b for a, b in zip(*outputs, strict=True)), own.runs[OUTSIDE]
    return {
        **{
            heading: number(max(own.runs[name], default=None), 0)
            for name, heading in _GRAPHS.items()
        },
        "Outside, median": number(median(outside), 0),
        "Outside, mean": number(fmean(outside), 1),
        "Tokens per pass": number(own.measurement.tokens_per_pass),
        "Per token": number(own.per_token, 1),
        "Fewer": ratio(baseline.per_token / own.per_token),
        "= plain": f"{equal}/{len(outputs[0])}",
    }


class _Operators(TorchDispatchMode):
    """It knows the graphs, the kernels and their checks by the names that a profiler sees."""

    def __init__(self, runs: dict[str, list[int]]) -> None:
        super().__init__()
        self._runs, self._outside = runs, 0
        self._regions: list[str] = []

    def count(self) -> None:
        if not self._regions:
            self._outside += 1
        elif len(self._regions) == 1:
            self._runs[self._regions[0].removeprefix(GRAPH)][-1] += 1

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = operator.overloadpacket.__name__, kwargs or {}
        if name == "_record_function_enter_new":
            self._enter(args[0])
        elif name == "_record_function_exit":
            self._regions.pop()
        elif len(self._regions) < 2:
            with self:  # a composite operator counts as its parts
                if (result := operator.decompose(*args, **kwargs)) is not NotImplemented:
                    return result
            if not (operator.is_view or name.startswith(_FREE)):
                self.count()
        return operator(*args, **kwargs)

    def _enter(self, region: str) -> None:
        if region.startswith((GRAPH, KERNEL)):
            self.count()
        if region.startswith(GRAPH):
            self._runs[region.removeprefix(GRAPH)].append(0)
        self._regions.append(region)

    def read(self) -> None:
        """A pass ends when the host reads its result."""
        self.count()
        if len(self._runs[OUTSIDE]) < len(self._runs["verify"]):
            self._runs[OUTSIDE].append(self._outside)
            self._outside = 0


class _Transfers(TorchFunctionMode):
    """On a CPU, they reach no operator."""

    def __init__(self, operators: _Operators) -> None:
        super().__init__()
        self._operators = operators

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        if name == "tolist":
            self._operators.read()
        elif name == "to" and kwargs.get("non_blocking"):
            self._operators.count()
        return function(*args, **kwargs)
