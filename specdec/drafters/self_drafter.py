"""Draft with the verifier's own decoder, its weights rounded to 4 bits. It needs no training.

It has no encoder and no cache. It reads the verifier's exact keys and values, and writes its own
just past them, where the verifier's next pass overwrites them.
"""

import math
from collections.abc import Sequence
from copy import deepcopy
from functools import partial

import numpy as np
import torch
from torch import Tensor

from specdec.decoding.drafting import LoadedDrafter, Proposer
from specdec.decoding.logit_rules import apply_rules
from specdec.decoding.request import Request
from specdec.drafters.trees import Chain
from specdec.errors import SpecDecError
from specdec.kernels.linear import NativeLinear
from specdec.model.blocks import Block, tokens_and_positions
from specdec.model.cache import KVCache
from specdec.model.layers import ACTIVATIONS
from specdec.model.transformer import EncoderDecoder

# These were chosen on newstest2013.
# In nats: about how far rounding moves the gap between the two best tokens.
_ROUNDING_NOISE = 0.35
# How often a drawn token is accepted, which depends little on the scores.
_SAMPLED_ACCEPTANCE = 0.9
# Another token costs a pass of the rounded decoder, so a chain stops below this path probability.
_WORTH_GOING_ON = 0.7
_LONGEST_CHAIN = 10


def self_drafter(model: EncoderDecoder) -> LoadedDrafter:
    if model.backend.name != "c" or model.backend.precision not in (torch.float32, torch.bfloat16):
        raise SpecDecError(
            "--drafter self needs a CPU with the C kernels, and --dtype float32 or bfloat16"
        )
    return LoadedDrafter(partial(SelfDrafter, RoundedDecoder(model)))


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
        bias = decoder.relative_bias.by_offset() if decoder.relative_bias else None
        self._runner = model.backend.runner(layers, decoder.final_norm, bias)
        assert isinstance(model.output, NativeLinear)
        self._output = model.output.rounded()

    def logits(self, cache: KVCache, blocks: Sequence[Block]) -> Tensor:
        """One pass: [tokens, vocabulary]."""
        model = self._model
        states = model.decoder.embed(*tokens_and_positions(blocks, cache.lengths, model.device))
        return self._output(self._runner.decode(states, cache, blocks) * model.config.output_scale)


class SelfDrafter(Proposer):
    """Drafts a chain. Where the second-best token is close, it is offered beside the best."""

    def __init__(self, decoder: RoundedDecoder) -> None:
        self._decoder = decoder

    def share_cache(self, cache: KVCache) -> None:
        self._cache = cache

    def draft(self, requests: Sequence[Request]) -> list[Block]:
        chains = [Chain(request) for request in requests]
        runners_up: list[tuple[float, int, int, Block]] = []
        while growing := [chain for chain in chains if _can_grow(chain)]:
            scores = self._decoder.logits(self._cache, [_newest(c.block) for c in growing])
            apply_rules(scores, ((chain.request.rules, chain.history) for chain in growing))
            confidence = []
            for chain, own_scores in zip(growing, scores.numpy(), strict=True):
                if chain.request.sampler:
                    confidence.append(_SAMPLED_ACCEPTANCE)
                    continue
                block, (token, upset) = chain.block, _runner_up(own_scores)
                confidence.append(1 - upset)
                if upset:
                    parent = len(block.tokens) - 1
                    runners_up.append((block.path_probs[parent] * upset, token, parent, block))
            Chain.grow(growing, scores, confidence)
        for path_prob, token, parent, block in sorted(runners_up, key=lambda each: -each[0]):
            block.add(token, parent, path_prob)
        return [chain.block for chain in chains]


def _can_grow(chain: Chain) -> bool:
    if chain.request.settings.block_size is not None:
        return chain.can_grow(0.0)
    threshold = max(_WORTH_GOING_ON, chain.request.draft_threshold)
    return chain.can_grow(threshold) and len(chain.block.tokens) <= _LONGEST_CHAIN


def _newest(chain: Block) -> Block:
    """A block of the chain's last token alone. Those before it are in their cells already."""
    return Block(chain.slot, chain.tokens[-1:], [], [], chain.paths[-1:])


def _runner_up(scores: np.ndarray) -> tuple[int, float]:
    """The second-best of [vocabulary] scores, and the probability that the verifier prefers it."""
    best = scores.argmax()
    top, scores[best] = float(scores[best]), -math.inf
    second = int(scores.argmax())
    odds, scores[best] = math.exp((float(scores[second]) - top) / _ROUNDING_NOISE), top
    return second, odds / (1 + odds)
