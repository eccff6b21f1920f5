"""The speed-up that a drafter's acceptance rate and costs predict (Leviathan et al. 2023)."""

from dataclasses import dataclass
from statistics import fmean

from specdec.evaluation.harness import Measurement


def per_pass(measurement: Measurement, *parts: str) -> float:
    """The mean seconds that these parts of the work take in a pass."""
    return sum(measurement.parts[part] for part in parts) / measurement.batch_passes


@dataclass(frozen=True)
class Forecast:
    plain: Measurement
    # The drafter at a block size of 1: on whole outputs, and on their first two tokens only.
    one_token: Measurement
    openings: Measurement

    @property
    def alpha(self) -> float:
        """The acceptance rate. A pass adds two tokens if its draft was accepted."""
        # A pass that adds only an output's last token says nothing: no bonus token can follow.
        outputs = (own[:-1] if own[-1] == 1 else own for own in self.one_token.accepted_lengths)
        return fmean(count - 1 for lengths in outputs for count in lengths)

    @property
    def draft_seconds(self) -> float:
        """For one token. It leaves out the first drafts, in which a drafter reads the source."""
        seconds = self.one_token.parts["draft"] - self.openings.parts["draft"]
        return max(seconds, 0) / max(self.one_token.batch_passes - self.openings.batch_passes, 1)

    @property
    def cost_ratio(self) -> float:
        return self.draft_seconds / per_pass(self.plain, "verify")

    def expected_tokens(self, block_size: int) -> float:
        """(1 - alpha^(block size + 1)) / (1 - alpha), which this sum gives at alpha = 1 too."""
        return sum(self.alpha**depth for depth in range(block_size + 1))

    def ideal_speed_up(self, block_size: int) -> float:
        """The paper's formula, which treats the encoder and a pass's extra tokens as free."""
        return self.expected_tokens(block_size) / (block_size * self.cost_ratio + 1)

    def expected_speed_up(self, block_size: int, measured: Measurement) -> float:
        """The same model of acceptance, with the costs that were `measured` at this block size."""
        passes = self.plain.batch_passes / self.expected_tokens(block_size)
        reading = self.openings.parts["draft"] - self.openings.batch_passes * self.draft_seconds
        each = per_pass(measured, "draft", "verify") - reading / measured.batch_passes
        seconds = self.plain.parts["encode"] + reading + passes * each
        return sum(self.plain.parts.values()) / seconds
