"""What a benchmark will run, checked and tokenized without loading any weights."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from importlib.util import find_spec

from specdec.drafters.choice import DrafterChoice, choose_drafter
from specdec.errors import SpecDecError, install_command
from specdec.evaluation.bench import ASSISTED, PEERS, Setup
from specdec.io.reading import Input
from specdec.kernels.threads import thread_limit, threads_under
from specdec.loaders.fairseq.checkpoint import FairseqCheckpoint
from specdec.loaders.opening import (
    AnyCheckpoint,
    commit_of,
    open_verifier,
    warn_of_unapplied_settings,
)
from specdec.model.backend import choose_device
from specdec.options import Options, TextFiles
from specdec.preprocess import Preprocessor

logger = logging.getLogger(__name__)

# The system whose output all the others are compared with.
GREEDY = "specdec none"


@dataclass(frozen=True)
class OwnSystem:
    name: str
    drafter: str
    options: Options
    lossy: bool = False


@dataclass(frozen=True)
class Plan:
    checkpoint: AnyCheckpoint
    setup: Setup
    own_systems: list[OwnSystem]
    peers: list[str]
    # If a peer named by the user cannot run, that is an error. A default peer is just left out.
    peers_were_named: bool
    # The inputs that are not blank, and their token ids, in the order in which they are run.
    inputs: list[Input]
    sources: list[list[int]]
    decode: Callable[[list[int]], str]
    # The drafters that transformers' assisted generation is timed with.
    assistants: list[str] = field(default_factory=list)

    @property
    def batch_size(self) -> int:
        return self.setup.options.batch_size or 1

    @property
    def batches(self) -> list[list[list[int]]]:
        return _in_batches(self.sources, self.batch_size)

    def batches_of(self, size: int) -> list[list[list[int]]]:
        return _in_batches(sorted(self.sources, key=len, reverse=True), size)


def plan_benchmark(
    model: str,
    inputs: Sequence[Input],
    options: Options,
    *,
    drafters: Sequence[str],
    peers: Sequence[str] | None,
    device: str | None,
    dtype: str,
    threads: int | None,
    text_files: TextFiles | None = None,
    relaxed: Options | None = None,
    revision: str | None = None,
) -> Plan:
    """`relaxed` holds the options of relaxed acceptance, to time it beside beam search."""
    text_files = text_files or TextFiles()
    device = str(choose_device(device, dtype))
    checkpoint = open_verifier(model, text_files, revision)
    drafters = [name for name in dict.fromkeys(drafters) if name != "none"]
    # Check `none` only if it is the only drafter: beside others, it runs without draft options.
    choices = [choose_drafter(drafter, checkpoint) for drafter in drafters or ["none"]]
    for choice in choices:
        choice.check(options)
        if relaxed:
            choice.check(relaxed)
    if isinstance(checkpoint, FairseqCheckpoint):
        peers = peers or []
        if set(peers) - {"ctranslate2"}:
            raise SpecDecError("of --peers, only ctranslate2 runs fairseq checkpoints")
    elif checkpoint.origin.adapter:
        if peers:
            raise SpecDecError("--peers would run without the adapter: give a merged model")
        peers = []
    installed_peers = _installed_peers(peers)

    options = replace(options.seeded(), batch_size=options.batch_size or 1)
    assistants = _assistants(choices, options) if ASSISTED in (peers or []) else []
    preprocessor = Preprocessor(checkpoint, options, cuts=True)
    pairs = [(given, each) for given in inputs if (each := preprocessor.request(given)).source]
    if not pairs:
        raise SpecDecError("the input has no text to time")
    if options.batch_size != 1:
        pairs.sort(key=lambda pair: -len(pair[1].source))  # so that the peers pad less
    warn_of_unapplied_settings(checkpoint, options)
    threads, rules = threads or threads_under(thread_limit()), pairs[0][1].rules
    beams, commit = preprocessor.settings.beams, commit_of(checkpoint)
    return Plan(
        checkpoint,
        Setup(model, device, dtype, threads, options, rules, text_files, beams, commit),
        _own_systems(drafters, options, relaxed),
        installed_peers,
        peers is not None,
        [given for given, _ in pairs],
        [request.source for _, request in pairs],
        checkpoint.tokenizer.decode,
        assistants,
    )


def _own_systems(drafters: list[str], options: Options, relaxed: Options | None) -> list[OwnSystem]:
    systems = [OwnSystem(GREEDY, "none", options)]
    systems += [OwnSystem(f"specdec {d}", d, options, bool(options.lossy_rule)) for d in drafters]
    if options.has_beams:
        systems.append(OwnSystem(f"{GREEDY}, greedy", "none", options.without_beams()))
    if relaxed:
        systems += [OwnSystem(f"specdec {d}, relaxed", d, relaxed, True) for d in drafters]
    return systems


def _in_batches(sources: list[list[int]], size: int) -> list[list[list[int]]]:
    return [sources[start : start + size] for start in range(0, len(sources), size)]


def _assistants(choices: Sequence[DrafterChoice], options: Options) -> list[str]:
    if options.batch_size != 1 or options.has_beams:
        raise SpecDecError(
            "transformers' assisted generation takes --batch-size 1 only, and no --beam"
        )
    if not (names := [choice.name for choice in choices if choice.is_hugging_face_model]):
        raise SpecDecError(f"--peers {ASSISTED} needs a --drafter that is a Hugging Face model")
    return names


def _installed_peers(wanted: Sequence[str] | None) -> list[str]:
    peers = [peer for peer in PEERS if wanted is None or peer in wanted]
    if "ctranslate2" in peers and find_spec("ctranslate2") is None:
        advice = f"install it with {install_command('ctranslate2')}"
        if wanted is not None:
            raise SpecDecError(f"CTranslate2 is missing: {advice}")
        logger.warning("CTranslate2 is left out: %s", advice)
        peers.remove("ctranslate2")
    return peers
