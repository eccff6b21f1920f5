"""Operations that have a Triton kernel beside their PyTorch form, and the check between the two.

`@fused` marks the PyTorch form of an operation in `x.py`. The function of the same name in
`x_triton.py` takes the same arguments and launches the kernel, or returns `NotImplemented` for a
size that the kernel does not serve. Kernels run only within `Fusion.active`.
"""

import logging
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cached_property, wraps
from importlib import import_module
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor
from torch.profiler import record_function

from specdec.errors import first_line, is_out_of_memory

logger = logging.getLogger(__name__)

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

# The names under which a profiler sees a kernel's launch, and the work of checking a kernel.
KERNEL, CHECK = "triton: ", "check"
# The largest error that rounding explains, as a share of a value's size plus its row's mean size.
_TOLERANCES = {torch.float16: 0.02, torch.bfloat16: 0.1}
_USUAL_TOLERANCE = 2e-3
_LARGEST_INEXACT = 30.0


def simulates_gpu() -> bool:
    return os.environ.get("SPECDEC_SIMULATE_GPU") == "1"


if simulates_gpu():  # Triton reads this when anything first imports it
    os.environ["TRITON_INTERPRET"] = "1"


@dataclass(eq=False)
class Operation:
    plain: Callable[..., Any]
    # From the operation's arguments: the tensors that it writes to.
    writes: Callable[..., Sequence[Tensor]]
    # If it returns the best values and their indices, whose order a tie leaves open: the position
    # of the argument that says how many.
    ranks: int | None
    # Whether its rows mix small values with large ones that are exact, such as token ids or masks.
    is_uneven: bool

    @cached_property
    def kernel(self) -> Callable[..., Any]:
        return getattr(import_module(f"{self.plain.__module__}_triton"), self.plain.__name__)


# The fusion whose kernels run now, and whether it checks them.
_active: ContextVar[tuple["Fusion", bool] | None] = ContextVar("active", default=None)


def fused(
    writes: Callable[..., Sequence[Tensor]] = lambda *_: (),
    ranks: int | None = None,
    is_uneven: bool = False,
) -> Callable[[Callable[Arguments, Result]], Callable[Arguments, Result]]:
    """The operation takes its arguments by position."""

    def decorate(plain: Callable[..., Result]) -> Callable[..., Result]:
        operation = Operation(plain, writes, ranks, is_uneven)

        @wraps(plain)
        def call(*arguments: Any) -> Result:
            if (active := _active.get()) is None:
                return plain(*arguments)
            return active[0].call(operation, arguments, checks=active[1])

        return call

    return decorate


def is_fusing() -> bool:
    return _active.get() is not None


def launch(kernel: Any, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
    active = _active.get()
    assert active
    with record_function(KERNEL + kernel.__name__):
        if dry_run := active[0].dry_run:
            dry_run(kernel, grid, arguments, constants)
        else:
            kernel[grid](*arguments, **constants)


class Fusion:
    """Runs one model's kernels, and remembers which of them it has given up."""

    def __init__(self) -> None:
        self.failed: set[Operation] = set()
        self._lacks_triton = False
        # If set, it is given each launch, and PyTorch computes the result. That counts launches
        # far sooner than the interpreter does, and compiles kernels with no GPU.
        self.dry_run: Callable[[Any, tuple[int, ...], tuple, dict[str, Any]], object] | None = None

    def active(self, checks: bool) -> AbstractContextManager[None]:
        """With `checks`, each call runs both forms, and so waits for the device."""
        return _within((self, checks))

    def call(self, operation: Operation, arguments: tuple, checks: bool) -> Any:
        result = NotImplemented
        if not (self._lacks_triton or operation in self.failed):
            is_checked = checks and not self.dry_run
            result = (
                self._checked(operation, arguments) if is_checked else operation.kernel(*arguments)
            )
        if result is NotImplemented:
            return operation.plain(*arguments)
        if self.dry_run:
            with record_function(CHECK), _within(None):
                return operation.plain(*arguments)
        return result

    def _checked(self, operation: Operation, arguments: tuple) -> Any:
        written = operation.writes(*arguments)
        with record_function(CHECK), _within(None):
            before = [tensor.clone() for tensor in written]
            result = operation.plain(*arguments)
            expected = [tensor.clone() for tensor in tensors_in((result, *written))]
            _fill(written, before)
        try:
            found = operation.kernel(*arguments)
            with record_function(CHECK), _within(None):
                if found is NotImplemented or _is_close(operation, arguments, found, expected):
                    return found
            raise RuntimeError("its result differs")
        except Exception as error:  # Triton's errors have no narrower base
            if is_out_of_memory(error):
                raise
            self._give_up(operation, error)
            _fill(written, before)
            return NotImplemented

    def _give_up(self, operation: Operation, error: Exception) -> None:
        self.failed.add(operation)
        self._lacks_triton = isinstance(error, ImportError)
        what = "Triton" if self._lacks_triton else f"the Triton kernel {operation.plain.__name__}"
        logger.warning("going on without %s, which is slower: %s", what, first_line(error))


def tensors_in(value: object) -> list[Tensor]:
    """All tensors in `value`, which may be nested tuples."""
    if isinstance(value, tuple):
        return [tensor for part in value for tensor in tensors_in(part)]
    return [value] if isinstance(value, Tensor) else []


@contextmanager
def _within(active: tuple[Fusion, bool] | None) -> Iterator[None]:
    token = _active.set(active)
    try:
        yield
    finally:
        _active.reset(token)


def _fill(tensors: Sequence[Tensor], values: Sequence[Tensor]) -> None:
    for tensor, value in zip(tensors, values, strict=True):
        tensor.copy_(value)


def _is_close(operation: Operation, arguments: tuple, result: Any, expected: list[Tensor]) -> bool:
    found = tensors_in((result, *operation.writes(*arguments)))
    if [(t.shape, t.dtype) for t in found] != [(t.shape, t.dtype) for t in expected]:
        return False
    if any(tensor.isnan().any() for tensor in expected):  # the model itself has overflowed
        return True
    if (at := operation.ranks) is not None:
        (values, indices), expected_indices = found, expected[1]
        # The last value may tie with the next, which was left out.
        ranked, _ = operation.plain(*arguments[:at], arguments[at] + 1, *arguments[at + 1 :])
        is_tied = torch.zeros_like(ranked, dtype=torch.bool)
        is_tied[..., :-1] = _are_near(ranked[..., 1:], ranked[..., :-1])
        is_tied[..., 1:] |= is_tied[..., :-1].clone()
        found = [values, expected_indices.where(is_tied[..., : indices.shape[-1]], indices)]
    # A whole cache may be among them, which is exact, and too large for arithmetic.
    pairs = (pair for pair in zip(found, expected, strict=True) if not torch.equal(*pair))
    return all(_are_near(*pair, operation.is_uneven).all() for pair in pairs)


def _are_near(found: Tensor, expected: Tensor, is_uneven: bool = False) -> Tensor:
    if not expected.is_floating_point():
        return found == expected
    sizes = expected.float().abs().nan_to_num(posinf=0)
    tolerance = _TOLERANCES.get(expected.dtype, _USUAL_TOLERANCE)
    sizes = sizes + sizes.mean(dim=-1, keepdim=True)
    allowed = tolerance * (sizes.clamp(max=_LARGEST_INEXACT) if is_uneven else sizes) + 1e-6
    return (found == expected) | ((found.float() - expected.float()).abs() <= allowed)
