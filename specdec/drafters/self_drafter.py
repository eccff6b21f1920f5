"""Draft with the verifier's own decoder, its weights rounded to 4 bits. It needs no training.

It has no encoder and no cache. It reads the verifier's exact keys and values, and writes its own
just past them, where the verifier's next pass overwrites them. It scores only a shortlist of the
vocabulary, with the verifier's output layer: see shortlist.h.
"""

from collections.abc import Sequence
from copy import deepcopy
from functools import partial

import torch

from specdec.decoding.drafting import Description, NewProposer, Proposer, Row, Workspace
from specdec.drafters.native import NativeDrafts
from specdec.errors import SpecDecError, option
from specdec.kernels.bindings import Fields, array_of, buffer, call, struct
from specdec.kernels.linear import NativeLinear
from specdec.model.backend import Backend
from specdec.model.blocks import Block
from specdec.model.layers import ACTIVATIONS
from specdec.model.native import decoder_fields
from specdec.model.native_cache import NativeCache
from specdec.model.runners import NativeRunner
from specdec.model.transformer import EncoderDecoder

# These were chosen on newstest2013.
# In nats: about how far rounding moves the gap between the two best tokens.
_ROUNDING_NOISE = 0.25
# How often a drawn token is accepted, if nothing more is known.
_SAMPLED_ACCEPTANCE = 0.9
# Another token costs a pass of the rounded decoder, so a chain stops below this path probability.
_WORTH_GOING_ON = 0.7
# A shortlist holds this many groups of 32 adjacent tokens.
_FEWEST_GROUPS, _MOST_GROUPS = 32, 256
# Past the fewest, a draw also needs the groups that are this many nats from the best.
_SAMPLED_MARGIN = 8.0
# The bits that a draft token reads for each weight of the layers, and of the output layer.
_LAYER_BITS, _OUTPUT_BITS = 5, 1.3


def _runs_on(backend: Backend) -> bool:
    return backend.library is not None


def _token_cost(model: EncoderDecoder) -> float:
    """In plain passes. Attention is no faster than the verifier's."""
    assert model.native
    in_layers, in_output = model.config.layer_weights, model.config.output_weights
    bits = _LAYER_BITS * in_layers + _OUTPUT_BITS * in_output
    return 0.05 + bits / (8 * model.native.weight_bytes * (in_layers + in_output))


def _load(model: EncoderDecoder) -> NewProposer:
    if not _runs_on(model.backend):
        raise SpecDecError(f"{option('drafter')} self needs a CPU with the C kernels")
    return partial(SelfDrafter, RoundedDecoder(model))


SELF_DRAFTER = Description(
    "self", _load, runs_on=_runs_on, serves_beams=False, token_cost=_token_cost
)


class RoundedDecoder:
    """Its embeddings and its output layer are the verifier's."""

    def __init__(self, model: EncoderDecoder) -> None:
        decoder = model.decoder
        # `deepcopy` puts these in place of the originals. The source is projected by the verifier.
        replacements: dict[int, object] = {id(each): each for each in ACTIVATIONS.values()}
        for name, module in decoder.layers.named_modules():
            if isinstance(module, NativeLinear):
                replacements[id(module)] = module if "key_value" in name else module.rounded()
        layers = list(deepcopy(decoder.layers, replacements))
        runner = NativeRunner(layers, decoder.final_norm, decoder.bias_by_offset())
        assert isinstance(model.output, NativeLinear)
        self.library, self.vocab_size = model.output.library, model.output.outputs
        self.native = struct(
            "SelfModel",
            decoder=decoder_fields(decoder, runner, model.output, model.config.output_scale),
            screen=_screen_fields(model.output),
            rounding_noise=_ROUNDING_NOISE,
            sampled_acceptance=_SAMPLED_ACCEPTANCE,
            sampled_margin=_SAMPLED_MARGIN,
        )


def _screen_fields(output: NativeLinear) -> Fields:
    library, matrix = output.library, struct("Matrix", **output.matrix)
    fields = {
        "signs": buffer(torch.empty(library.signs_length(matrix), dtype=torch.int64)),
        "scales": buffer(torch.empty(output.matrix["scales"].length, dtype=torch.float32)),
        "spreads": buffer(torch.empty(output.inputs, dtype=torch.float32)),
        "fewest_groups": _FEWEST_GROUPS,
        "most_groups": _MOST_GROUPS,
    }
    call(library.build_screen, matrix, struct("Screen", **fields))
    return fields


class SelfDrafter(Proposer):
    """Drafts a chain. Where the second-best token is close, it is offered beside the best."""

    def __init__(self, decoder: RoundedDecoder, workspace: Workspace) -> None:
        self._decoder, self._drafts = decoder, NativeDrafts(decoder.library.draft_self)
        assert isinstance(workspace.cache, NativeCache)
        self._cache = workspace.cache

    def draft(self, rows: Sequence[Row]) -> list[Block]:
        self._cache.reserve({row.slot: len(row.tokens) + row.limit for row in rows})
        # With lenience, the rejection test needs the distribution behind each token.
        stated = {
            row: torch.empty(row.limit, self._decoder.vocab_size, dtype=torch.float32)
            for row in rows
            if row.request.sampler and row.request.settings.acceptance.is_lossy
        }
        chains = [
            {
                "worth_going_on": _worth_going_on(row),
                "distributions": buffer(stated.get(row)),
                "passes": row.request.passes,
            }
            for row in rows
        ]
        given = self._decoder.native, self._cache.native(), array_of("Chain", chains)
        blocks = self._drafts.blocks(rows, *given)
        for row, block in zip(rows, blocks, strict=True):
            if row in stated:
                block.distributions = dict(enumerate(stated[row][: len(block.tokens) - 1]))
        return blocks


def _worth_going_on(row: Row) -> float:
    if row.request.settings.block_size is not None:
        return 0.0
    return max(_WORTH_GOING_ON, row.threshold)
