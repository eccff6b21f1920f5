"""specdec, with one drafter."""

from specdec.engine.models import load_models, open_verifier
from specdec.evaluation.systems import Outcome, Setup


class Runner:
    def __init__(self, setup: Setup, drafter: str) -> None:
        checkpoint = open_verifier(setup.model, setup.text_files)
        models = load_models(checkpoint, drafter, setup.device, setup.dtype, setup.threads)
        self.rules = setup.rules
        options = setup.options.without_drafts() if drafter == "none" else setup.options
        self.loop = models.loop(options)

    def run(self, sources: list[list[int]]) -> Outcome:
        loop = self.loop
        loop.encoder_seconds = 0
        rows = sorted(loop.run(sources, [self.rules] * len(sources)), key=lambda row: row.index)
        outputs = [row.tokens[1:] for row in rows]
        return Outcome(outputs, sum(row.passes for row in rows), loop.encoder_seconds)
