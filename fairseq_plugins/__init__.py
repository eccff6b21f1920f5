"""fairseq's `--user-dir`: thin adapters between its commands and specdec.

Importing the package registers the task, the drafter models, and their criteria and optimizer.
"""

import sys
from importlib.util import find_spec
from types import TracebackType

from specdec.errors import SpecDecError
from specdec.options import flag

_earlier_hook = sys.excepthook
# The options that fairseq has under other names.
_THEIR_NAMES = {"sample": "sampling", "top_k": "sampling_topk", "top_p": "sampling_topp"}


def fairseq_flag(option: str) -> str:
    return flag(_THEIR_NAMES.get(option, option))


def _report(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
    """Print a user's mistake as one line. fairseq's commands would show a traceback."""
    if not isinstance(error, SpecDecError):
        return _earlier_hook(kind, error, trace)
    # torch.distributed's hook, which calls this one, has swapped `sys.stderr` for a buffer.
    print(f"specdec: error: {error.worded(fairseq_flag)}", file=sys.__stderr__)
    if not hasattr(sys, "ps1"):  # do not exit an interactive Python
        sys.exit(2)


sys.excepthook = _report

if find_spec("fairseq") is None:
    from specdec.errors import missing_fairseq

    raise missing_fairseq()

from fairseq_plugins import architectures, criterion, optimization, task  # noqa: E402, F401
from fairseq_plugins.architectures import (  # noqa: E402
    spec_drafter_6_6,
    spec_drafter_12_2,
    spec_drafter_causal,
    spec_drafter_small,
)
from fairseq_plugins.model import FairseqSpecDrafter  # noqa: E402

__all__ = [
    "FairseqSpecDrafter",
    "spec_drafter_6_6",
    "spec_drafter_12_2",
    "spec_drafter_causal",
    "spec_drafter_small",
]
