"""The systems and inputs of `specdec bench`, and their run."""

import logging
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from importlib.util import find_spec
from typing import NamedTuple

from tqdm import tqdm

from specdec.api import Generator
from specdec.errors import SpecDecError, install_command
from specdec.evaluation import harness
from specdec.evaluation.bench import ASSISTED, PEERS
from specdec.evaluation.harness import Report, Setup, System, in_groups, run_experiment
from specdec.evaluation.harness.worker import converted_for_ctranslate2, in_own_process
from specdec.io.reading import Input
from specdec.loaders.fairseq.checkpoint import FairseqCheckpoint
from specdec.loaders.opening import AnyCheckpoint, warn_of_unapplied_settings
from specdec.options import Options, flag

logger = logging.getLogger(__name__)

# The system whose output all the others are compared with.
PLAIN = "specdec none"


class OwnSystem(NamedTuple):
    drafter: str
    options: Options


class Benchmark:
    """Checks the systems and tokenizes the inputs, and loads no weights until `measure`."""

    def __init__(
        self,
        plain: Generator,
        setup: Setup,
        inputs: Sequence[Input],
        drafters: Sequence[str],
        peers: Sequence[str] | None,
        relaxed: Options | None = None,
    ) -> None:
        """`relaxed` holds the options of relaxed acceptance, to time it beside beam search."""
        self.plain, self.setup, self.relaxed, options = plain, setup, relaxed, setup.options
        self.batch_size = options.batch_size or 1
        drafted = {name: plain.with_drafter(name) for name in drafters if name != "none"}
        # Beside other drafters, `none` runs without the draft options. Alone, it refuses them.
        for generator in drafted.values() or [plain]:
            for each in filter(None, [options, relaxed]):
                generator.drafter.check(each)
        undrafted = options.without_drafts()
        self.own = {PLAIN: OwnSystem("none", undrafted)}
        self.own |= {f"specdec {name}": OwnSystem(name, options) for name in drafted}
        if options.has_beams:
            self.own[f"{PLAIN}, greedy"] = OwnSystem("none", undrafted.without_beams())
        if relaxed:
            self.own |= {f"specdec {name}, relaxed": OwnSystem(name, relaxed) for name in drafted}

        self.peers, self._peers_were_named = _peers(plain.checkpoint, peers), peers is not None
        self.assistants = _assistants(drafted, options) if ASSISTED in (peers or []) else []
        self.sources = [s for s in plain.tokenize(inputs, undrafted, cuts=True) if s.tokens]
        if not self.sources:
            raise SpecDecError("the input has no text to time")
        if self.batch_size > 1:
            self.sources.sort(key=lambda source: -len(source.tokens))  # so that the peers pad less
        warn_of_unapplied_settings(plain.checkpoint, options)

    def measure(
        self, repeats: int, sweep: Sequence[int], progress: Callable[[int, str], tqdm]
    ) -> dict[int, Report]:
        """A report for each batch size. Each size of the sweep gets one round of the inputs."""
        ids = [source.tokens for source in self.sources]
        main = in_groups(ids, self.batch_size) * repeats
        swept = {size: in_groups(sorted(ids, key=len, reverse=True), size) for size in sweep}
        turns = len(main) + sum(map(len, swept.values()))
        with ExitStack() as stack, progress(turns, "batch") as bar:
            systems = self._start(stack, ids[: self.batch_size])
            first = run_experiment(systems, main, warm_up=0, on_turn=bar.update)
            # Assisted generation comes last, and cannot batch.
            batching = dict(list(systems.items())[: len(systems) - len(self.assistants)])
            return {self.batch_size: first} | {
                size: run_experiment(batching, batches, warm_up=size, on_turn=bar.update)
                for size, batches in swept.items()
            }

    def _start(self, stack: ExitStack, warm_up: list[list[int]]) -> dict[str, System]:
        setup, systems = self.setup, dict[str, System]()

        def start(name: str, factory: str, *arguments: object) -> None:
            with ExitStack() as on_failure:
                process = in_own_process(name, f"{harness.__name__}.{factory}", *arguments)
                (system := on_failure.enter_context(process))(warm_up)
                stack.push(on_failure.pop_all())
            systems[name] = system

        for name, (drafter, options) in self.own.items():
            start(name, "ours:load", replace(setup, options=options), drafter)
        for peer in self.peers:
            try:
                if peer == "transformers":
                    start(peer, "transformers_peer:Runner", setup)
                else:
                    folder = converted_for_ctranslate2(setup.model, setup.text_files, setup.commit)
                    start(peer, "ctranslate2_peer:Runner", setup, stack.enter_context(folder))
            except SpecDecError as error:
                if self._peers_were_named:
                    raise
                logger.warning("going on without a peer, as %s", error.worded(flag))
        for name in self.assistants:
            start(f"transformers with {name}", "transformers_peer:Runner", setup, name)
        return systems


def _peers(checkpoint: AnyCheckpoint, wanted: Sequence[str] | None) -> list[str]:
    """The peers that were asked for, or by default the installed ones that run this model."""
    if isinstance(checkpoint, FairseqCheckpoint):
        if set(wanted := wanted or []) - {"ctranslate2"}:
            raise SpecDecError("of --peers, only ctranslate2 runs fairseq checkpoints")
    elif checkpoint.origin.adapter:
        if wanted:
            raise SpecDecError("--peers would run without the adapter: give a merged model")
        return []
    peers = [peer for peer in PEERS if wanted is None or peer in wanted]
    if "ctranslate2" in peers and find_spec("ctranslate2") is None:
        advice = f"install it with {install_command('ctranslate2')}"
        if wanted is not None:
            raise SpecDecError(f"CTranslate2 is missing: {advice}")
        logger.warning("CTranslate2 is left out: %s", advice)
        peers.remove("ctranslate2")
    return peers


def _assistants(drafted: dict[str, Generator], options: Options) -> list[str]:
    if options.batch_size != 1 or options.has_beams:
        raise SpecDecError(
            "transformers' assisted generation takes --batch-size 1 only, and no --beam"
        )
    if names := [name for name, each in drafted.items() if each.drafter.is_hugging_face_model]:
        return names
    raise SpecDecError(f"--peers {ASSISTED} needs a --drafter that is a Hugging Face model")
