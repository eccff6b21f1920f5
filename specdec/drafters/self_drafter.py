"""Draft with the verifier's own decoder, its weights rounded to 4 bits. It needs no training.

It has no encoder and no cache. It reads the verifier's exact keys and values, and writes its own
just past them, where the verifier's next pass overwrites them.
"""

import math
from collections.abc import Sequence
from copy import deepcopy
from functools import partial

from torch import Tensor

from specdec.decoding.drafting import Description, NewProposer, Proposer, Row, Workspace
from specdec.drafters.native import NativeDrafts
from specdec.drafters.trees import Chain
from specdec.errors import SpecDecError, option
from specdec.kernels.bindings import array_of, struct
from specdec.kernels.linear import NativeLinear
from specdec.model.backend import Backend
from specdec.model.blocks import Block, tokens_and_positions
from specdec.model.cache import KVCache
from specdec.model.layers import ACTIVATIONS
from specdec.model.native import decoder_fields
from specdec.model.runners import NativeRunner
from specdec.model.transformer import EncoderDecoder

# These were chosen on newstest2013.
# In nats: about how far rounding moves the gap between the two best tokens.
_ROUNDING_NOISE = 0.35
# How often a drawn token is accepted, if nothing more is known.
_SAMPLED_ACCEPTANCE = 0.9
# Another token costs a pass of the rounded decoder, so a chain stops below this path probability.
_WORTH_GOING_ON = 0.7


def _runs_on(backend: Backend) -> bool:
    return backend.library is not None and backend.precision.is_floating_point


def _token_cost(model: EncoderDecoder) -> float:
    """In plain passes. A weight takes 5 bits, and attention is no faster than the verifier's."""
    assert model.native
    return 0.05 + 5 / (8 * model.native.weight_bytes)


def _load(model: EncoderDecoder) -> NewProposer:
    if not _runs_on(model.backend):
        raise SpecDecError(
            f"{option('drafter')} self needs a CPU with the C kernels, and no {option('dtype')} "
            "int8"
        )
    return partial(SelfDrafter, RoundedDecoder(model))


SELF_DRAFTER = Description(
    "self", _load, runs_on=_runs_on, serves_beams=False, token_cost=_token_cost
)


class RoundedDecoder:
    """Its embeddings are the verifier's."""

    def __init__(self, model: EncoderDecoder) -> None:
        decoder, self._model = model.decoder, model
        # `deepcopy` puts these in place of the originals. The source is projected by the verifier.
        replacements: dict[int, object] = {id(each): each for each in ACTIVATIONS.values()}
        for name, module in decoder.layers.named_modules():
            if isinstance(module, NativeLinear):
                replacements[id(module)] = module if "key_value" in name else module.rounded()
        layers = list(deepcopy(decoder.layers, replacements))
        bias = decoder.bias_by_offset()
        self._runner = NativeRunner(layers, decoder.final_norm, bias)
        assert isinstance(model.output, NativeLinear)
        assert model.native
        self._output, self.library = model.output.rounded(), model.native.library
        fields = decoder_fields(decoder, self._runner, self._output, model.config.output_scale)
        self.native = struct("Decoder", **fields)

    def logits(self, cache: KVCache, blocks: Sequence[Block]) -> Tensor:
        """One pass: [tokens, vocabulary]."""
        model = self._model
        states = model.decoder.embed(*tokens_and_positions(blocks, cache.lengths, model.device))
        return self._output(self._runner.decode(states, cache, blocks) * model.config.output_scale)


class SelfDrafter(Proposer):
    """Drafts a chain. Where the second-best token is close, it is offered beside the best."""

    def __init__(self, decoder: RoundedDecoder, workspace: Workspace) -> None:
        self._decoder, self._drafts = decoder, NativeDrafts(decoder.library.draft_self)
        self._cache = workspace.cache

    def draft(self, rows: Sequence[Row]) -> list[Block]:
        greedy = [row for row in rows if not row.request.sampler]
        blocks = iter(self._draft_greedily(greedy) if greedy else ())
        drawn = iter(self._draw([Chain(row) for row in rows if row.request.sampler]))
        return [next(drawn if row.request.sampler else blocks) for row in rows]

    def _draft_greedily(self, rows: list[Row]) -> list[Block]:
        self._cache.reserve(max(len(row.tokens) + row.limit for row in rows))
        thresholds = array_of("double", [_worth_going_on(row) for row in rows])
        given = self._decoder.native, self._cache.native(), thresholds, _ROUNDING_NOISE
        return self._drafts.blocks(rows, *given)

    def _draw(self, chains: list[Chain]) -> list[Block]:
        while growing := [c for c in chains if c.can_grow(_worth_going_on(c.row))]:
            logits = self._decoder.logits(self._cache, [_newest(c.block) for c in growing])
            scores = Chain.scores(growing, logits)
            for chain, own in zip(growing, scores.split(1), strict=True):
                if chain.request.settings.acceptance.is_lossy:
                    Chain.grow([chain], own, [_SAMPLED_ACCEPTANCE])
                    continue
                # With the verifier's own random numbers, the draft cannot change the sample.
                assert chain.request.sampler
                token, lead = chain.request.sampler.anticipate(own, len(chain.history))
                chain.add(token, 1 / (1 + math.exp(-lead / _ROUNDING_NOISE)))
        return [chain.block for chain in chains]


def _worth_going_on(row: Row) -> float:
    if row.request.settings.block_size is not None:
        return 0.0
    return max(_WORTH_GOING_ON, row.threshold)


def _newest(chain: Block) -> Block:
    """A block of the chain's last token alone. Those before it are in their cells already."""
    return Block(chain.slot, chain.tokens[-1:], [], [], chain.paths[-1:])
