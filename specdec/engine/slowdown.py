"""How much longer a small model's passes with drafts take than their timed costs say.

Its plain passes follow one another without Python, and its weights stay in the CPU's cache until a
drafter pushes them out. Only real passes of both kinds show what that is worth.
"""

from collections import deque
from statistics import median

from specdec.decoding.step import PassReport
from specdec.engine.costs import PassCosts

# In seconds. A longer pass streams its weights from memory either way.
SHORT_PASS = 2e-3
# A higher factor comes from a busy machine.
GREATEST_SLOWDOWN = 1.75
# How many of the latest passes of each kind are compared.
COMPARED_PASSES = 7


class Slowdown:
    def __init__(self, costs: PassCosts) -> None:
        self._costs = costs
        # For each pass: its seconds, over its cost.
        self._plain = deque[float](maxlen=COMPARED_PASSES)
        self._drafted = deque[float](maxlen=COMPARED_PASSES)
        self.factor = 1.0

    def begin_trial(self) -> None:
        """Old passes with drafts may have met a busy machine."""
        self._drafted.clear()
        self.factor = 1.0

    def record(self, report: PassReport) -> None:
        cost = report.passes * (self._costs.of(report.tokens) + report.cache_cost)
        paces = self._drafted if any(report.path_probs) else self._plain
        paces.extend([report.verify_seconds / cost] * report.passes)
        if len(self._plain) == len(self._drafted) == COMPARED_PASSES:
            factor = median(self._drafted) / median(self._plain)
            self.factor = min(max(factor, 1), GREATEST_SLOWDOWN)
