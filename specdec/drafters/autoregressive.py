"""Draft with a smaller model that has the verifier's vocabulary (Leviathan et al. 2023)."""

import math
from collections.abc import Sequence
from functools import partial
from itertools import accumulate

import torch
import torch.nn.functional as F
from torch import Tensor

from specdec.decoding.drafting import LoadedDrafter, PaddedDraft, Proposer
from specdec.decoding.request import Request, shared_length
from specdec.drafters.trees import Chain
from specdec.model.blocks import Block
from specdec.model.graphs import (
    Extent,
    StaticCache,
    StaticPass,
    bucket,
    every_slot,
    to_device,
)
from specdec.model.recording import Graphs
from specdec.model.transformer import EncoderDecoder

# A graph cannot stop at a doubtful token, so where the draft length adapts, a chain is this long.
_GRAPH_CHAIN_LENGTH = 3


def autoregressive_drafter(model: EncoderDecoder, verifier_vocab_size: int) -> LoadedDrafter:
    return LoadedDrafter(
        partial(AutoregressiveDrafter, model, verifier_vocab_size),
        partial(AutoregressiveGraphDrafter, model),
        model.token_bytes,
    )


class AutoregressiveDrafter(Proposer):
    def __init__(self, model: EncoderDecoder, verifier_vocab_size: int) -> None:
        self._model, self._verifier_vocab_size = model, verifier_vocab_size
        self._cache = model.new_cache()
        # By slot: the tokens that are in the cache. A slot is missing until its source is encoded.
        self._cached: dict[int, list[int]] = {}

    def start(self, requests: Sequence[Request]) -> None:
        for request in requests:
            self._cached.pop(request.slot, None)

    def draft(self, requests: Sequence[Request]) -> list[Block]:
        asked = [request for request in requests if request.draft_limit]
        if new := [request for request in asked if request.slot not in self._cached]:
            self._model.start(self._cache, [r.slot for r in new], _sources(self._model, new))
        for request in asked:
            # Rejected tokens are forgotten. The newest is always fed again, for its logits.
            length = shared_length([self._cached.get(request.slot, []), request.tokens[:-1]])
            self._cached[request.slot] = request.tokens[:length]
            self._cache.lengths[request.slot] = length
        chains = [Chain(request) for request in requests]
        while growing := [chain for chain in chains if self._can_grow(chain)]:
            Chain.grow(growing, self._next_scores(growing))
        return [chain.block for chain in chains]

    def _can_grow(self, chain: Chain) -> bool:
        positions = self._model.config.decoder.max_positions
        # Another token costs a pass of this model too, so the threshold is higher.
        is_likely = chain.can_grow(math.sqrt(chain.request.draft_threshold))
        return is_likely and (positions is None or len(chain.history) <= positions)

    def _next_scores(self, chains: list[Chain]) -> Tensor:
        """One pass of the small model: [chains, the verifier's vocabulary]."""
        vocab_size = self._model.config.decoder.vocab_size
        blocks = []
        for chain in chains:
            unseen = chain.history[len(self._cached[chain.request.slot]) :]
            blocks.append(Block.chain(chain.request.slot, _within(unseen, vocab_size)))
        ends = [end - 1 for end in accumulate(len(block.tokens) for block in blocks)]
        logits = self._model.logits(self._model.decode(self._cache, blocks)[ends])
        scores = F.pad(logits, (0, self._verifier_vocab_size - vocab_size), value=-math.inf)
        for chain, block, own_scores in zip(chains, blocks, scores, strict=True):
            self._cache.keep(block.slot, block.paths[-1])
            self._cached[block.slot] = list(chain.history)
            chain.request.rules.apply(own_scores, chain.history)
        return scores


class AutoregressiveGraphDrafter:
    """A greedy chain in one graph. It ignores the logit rules, which the verifier applies."""

    reads_states = False

    def __init__(self, model: EncoderDecoder, graphs: Graphs) -> None:
        self._model, self._graphs = model, graphs
        self.cache = StaticCache(model.config.decoder, model.dtype, model.device)

    def start(self, requests: Sequence[Request]) -> None:
        self._model.start(self.cache, [r.slot for r in requests], _sources(self._model, requests))

    def draft(self, requests: Sequence[Request]) -> PaddedDraft | None:
        count = max(request.draft_limit for request in requests)
        if requests[0].settings.block_size is None:
            count = min(count, _GRAPH_CHAIN_LENGTH)
        if not count:
            return None
        # The host never sees the drafts, so the accepted tokens are read again.
        cache, device, slots = self.cache, self._model.device, [r.slot for r in requests]
        unread = {r.slot: r.tokens[cache.lengths[r.slot] :] for r in requests}
        window = bucket(max(map(len, unread.values())))
        extent = cache.extent(slots, window + count)
        described = {
            slot: [cache.lengths[slot], cache.source_lengths[slot], len(tokens), *tokens]
            + [0] * (window - len(tokens))
            for slot, tokens in unread.items()
        }
        inputs = [to_device(every_slot(described), device)]
        tokens, confidence = self._graphs.run(self._chains, (extent, count), inputs, cache.stores)
        cache.lengths |= {request.slot: len(request.tokens) for request in requests}
        wanted = to_device(slots, device)
        return PaddedDraft.chains(tokens[wanted], confidence[wanted])

    def _chains(self, extent: Extent, count: int, described: Tensor) -> tuple[Tensor, Tensor]:
        """Tokens and confidence, [slots, count] each."""
        model, cache = self._model, self.cache
        starts, source_lengths, unread = described[:, :3].unbind(1)
        tokens = described[:, 3:].clamp(max=model.config.decoder.vocab_size - 1)
        slots = torch.arange(len(tokens), device=tokens.device)
        drafted, confidence = [], []
        for _ in range(count):
            step = StaticPass.chain(extent, starts, source_lengths, tokens.shape[1])
            states = step.decode(model, cache, tokens)[slots, unread - 1]
            probability, token = model.logits(states).softmax(dim=1).max(dim=1)
            drafted.append(token)
            confidence.append(probability)
            tokens, starts, unread = token[:, None], starts + unread, torch.ones_like(unread)
        return torch.stack(drafted, dim=1), torch.stack(confidence, dim=1)


def _sources(model: EncoderDecoder, requests: Sequence[Request]) -> list[list[int]]:
    encoder = model.config.encoder
    return [_within(r.source[: encoder.max_positions], encoder.vocab_size) for r in requests]


def _within(tokens: list[int], vocab_size: int) -> list[int]:
    """Models with one tokenizer may still pad their tables to different sizes."""
    return [min(token, vocab_size - 1) for token in tokens]
