"""Draft with a smaller model that has the verifier's vocabulary (Leviathan et al. 2023)."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate

import torch.nn.functional as F
from torch import Tensor

from specdec.decoding.drafting import Draft, OutputRow, SourceRow
from specdec.drafters.chain import Chain
from specdec.model.blocks import Block
from specdec.model.cache import KVCache
from specdec.model.transformer import EncoderDecoder


@dataclass
class _State:
    cache: KVCache
    # By slot: the tokens whose keys and values are in the cache.
    cached_tokens: dict[int, list[int]] = field(default_factory=dict)
    # Sources wait here until their rows are drafted for.
    unread: dict[int, list[int]] = field(default_factory=dict)


class AutoregressiveDrafter:
    def __init__(self, model: EncoderDecoder, verifier_vocab_size: int) -> None:
        self.model = model
        self.verifier_vocab_size = verifier_vocab_size

    def start(self, state: _State | None, rows: Sequence[SourceRow]) -> _State:
        state = state or _State(self.model.new_cache())
        encoder = self.model.config.encoder
        for row in rows:
            state.unread[row.slot] = _within(
                row.tokens[: encoder.max_positions], encoder.vocab_size
            )
            state.cached_tokens[row.slot] = []
        return state

    def draft(self, state: _State, rows: Sequence[OutputRow]) -> Draft:
        asked = [row for row in rows if row.limit]
        if slots := [row.slot for row in asked if row.slot in state.unread]:
            self.model.start(state.cache, slots, [state.unread.pop(slot) for slot in slots])
        for row in asked:
            _forget_rejected_tokens(state, row)
        chains = [Chain(row) for row in rows]
        while growing := [chain for chain in chains if self._can_grow(chain)]:
            Chain.grow(growing, self._next_scores(state, growing))
        return Chain.as_draft(chains, self.model.device)

    def _can_grow(self, chain: Chain) -> bool:
        positions = self.model.config.decoder.max_positions
        # Another token costs a pass of this model too, so the bar is higher.
        is_open = chain.is_open(math.sqrt(chain.row.min_confidence))
        return is_open and (positions is None or len(chain.history) <= positions)

    def _next_scores(self, state: _State, chains: list[Chain]) -> Tensor:
        """One pass of the small model: [chains, the verifier's vocabulary]."""
        vocab_size = self.model.config.decoder.vocab_size
        blocks = []
        for chain in chains:
            unseen = chain.history[len(state.cached_tokens[chain.row.slot]) :]
            blocks.append(Block.chain(chain.row.slot, _within(unseen, vocab_size)))
        ends = [end - 1 for end in accumulate(len(block.tokens) for block in blocks)]
        logits = self.model.logits(self.model.decode(state.cache, blocks)[ends])
        scores = F.pad(logits, (0, self.verifier_vocab_size - vocab_size), value=-math.inf)
        for chain, block, row_scores in zip(chains, blocks, scores, strict=True):
            state.cache.keep(block.slot, block.paths[-1])
            state.cached_tokens[block.slot] = list(chain.history)
            chain.row.rules.apply(row_scores, chain.history)
        return scores


def _forget_rejected_tokens(state: _State, row: OutputRow) -> None:
    # The newest token is always fed again, as its logits are needed.
    cached, kept = state.cached_tokens[row.slot], row.tokens[:-1]
    pairs = enumerate(zip(cached, kept, strict=False))
    length = next((i for i, (old, new) in pairs if old != new), min(len(cached), len(kept)))
    state.cached_tokens[row.slot] = cached[:length]
    state.cache.lengths[row.slot] = length


def _within(tokens: list[int], vocab_size: int) -> list[int]:
    """Models with one tokenizer may still pad their tables to different sizes."""
    return [min(token, vocab_size - 1) for token in tokens]
