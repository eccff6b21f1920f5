"""specdec, with one drafter."""

from specdec.engine.models import load_models, open_verifier
from specdec.engine.traces import Trace, spelled
from specdec.evaluation.systems import Outcome, Setup


class Runner:
    def __init__(self, setup: Setup, drafter: str) -> None:
        checkpoint = open_verifier(setup.model, setup.text_files)
        self.models = load_models(checkpoint, drafter, setup.device, setup.dtype, setup.threads)
        self.rules = setup.rules
        self.options = setup.options.without_drafts() if drafter == "none" else setup.options
        self.loop = self.models.loop(self.options)

    def run(self, sources: list[list[int]]) -> Outcome:
        loop = self.loop
        loop.batch_size, loop.encoder_seconds = len(sources), 0
        rows = sorted(loop.run(sources, [self.rules] * len(sources)), key=lambda row: row.index)
        yields = [count for row in rows for count in row.yields]
        return Outcome([row.tokens[1:] for row in rows], len(yields), loop.encoder_seconds, yields)

    def trace(self, source: list[int]) -> Trace:
        [row] = self.models.loop(self.options, traces=True).run([source], [self.rules])
        return spelled(row, self.models.checkpoint.tokenizer.decode)
