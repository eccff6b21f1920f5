"""specdec as a benchmark system, with one drafter."""

from dataclasses import replace

from specdec.decoding.request import Request
from specdec.drafters.choice import choose_drafter
from specdec.engine.engine import Engine, Times
from specdec.evaluation.bench import Outcome, Setup
from specdec.loaders.opening import open_verifier
from specdec.model.backend import Backend
from specdec.postprocess import Trace, spelled_trace
from specdec.preprocess import decoding_settings


class Runner:
    def __init__(self, setup: Setup, drafter: str) -> None:
        checkpoint = open_verifier(setup.model, setup.text_files, setup.commit)
        choice, backend = (
            choose_drafter(drafter, checkpoint),
            Backend.choose(setup.device, setup.dtype),
        )
        self._engine = Engine.load(checkpoint, choice, backend, setup.threads)
        options = setup.options.without_drafts() if drafter == "none" else setup.options
        self._settings = decoding_settings(options, checkpoint.beam_defaults)
        self._rules, self._decode = setup.rules, checkpoint.tokenizer.decode

    def run(self, sources: list[list[int]]) -> Outcome:
        engine, settings = self._engine, replace(self._settings, batch_size=len(sources))
        requests = [Request(source, self._rules, settings, n) for n, source in enumerate(sources)]
        engine.times = Times()
        engine.complete(requests)
        outputs = [request.outputs[0].tokens for request in requests]
        lengths = [count for request in requests for count in request.accepted_lengths]
        return Outcome(outputs, len(lengths), engine.times.encode, lengths)

    def trace(self, source: list[int]) -> Trace:
        request = Request(source, self._rules, replace(self._settings, traces=True))
        self._engine.complete([request])
        return spelled_trace(request, self._decode)
