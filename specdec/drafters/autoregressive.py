"""Draft with a smaller model that has the verifier's vocabulary (Leviathan et al. 2023)."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate

import torch.nn.functional as F

from specdec.decoding.drafting import Draft, OutputRow, SourceRow
from specdec.model.blocks import Block
from specdec.model.cache import KVCache
from specdec.model.transformer import EncoderDecoder


@dataclass
class _State:
    cache: KVCache
    # By slot: the tokens whose keys and values are in the cache.
    cached_tokens: dict[int, list[int]] = field(default_factory=dict)


@dataclass
class _Guess:
    row: OutputRow
    tokens: list[int] = field(default_factory=list)
    confidence: list[float] = field(default_factory=list)
    chance: float = 1.0


class AutoregressiveDrafter:
    def __init__(self, model: EncoderDecoder, verifier_vocab_size: int) -> None:
        self.model = model
        self.verifier_vocab_size = verifier_vocab_size

    def start(self, state: _State | None, rows: Sequence[SourceRow]) -> _State:
        state = state or _State(self.model.new_cache())
        encoder = self.model.config.encoder
        sources = [_within(row.tokens[: encoder.max_positions], encoder.vocab_size) for row in rows]
        self.model.start(state.cache, [row.slot for row in rows], sources)
        state.cached_tokens.update({row.slot: [] for row in rows})
        return state

    def draft(self, state: _State, rows: Sequence[OutputRow]) -> Draft:
        for row in rows:
            _forget_rejected_tokens(state, row)
        guesses = [_Guess(row) for row in rows]
        while growing := [guess for guess in guesses if self._can_grow(guess)]:
            self._grow(state, growing)
        return Draft.from_lists(
            [guess.tokens for guess in guesses],
            [guess.confidence for guess in guesses],
            device=self.model.device,
        )

    def _can_grow(self, guess: _Guess) -> bool:
        row, positions = guess.row, self.model.config.decoder.max_positions
        return (
            len(guess.tokens) < row.limit
            # Another token costs a pass of this model too, so the bar is higher.
            and guess.chance >= math.sqrt(row.min_confidence)
            and not (guess.tokens and guess.tokens[-1] in row.rules.eos_tokens)
            and (positions is None or len(row.tokens) + len(guess.tokens) <= positions)
        )

    def _grow(self, state: _State, guesses: list[_Guess]) -> None:
        """One pass of the small model adds a token to each guess."""
        histories = [guess.row.tokens + guess.tokens for guess in guesses]
        vocab_size = self.model.config.decoder.vocab_size
        blocks = []
        for guess, history in zip(guesses, histories, strict=True):
            unseen = history[len(state.cached_tokens[guess.row.slot]) :]
            blocks.append(Block.chain(guess.row.slot, _within(unseen, vocab_size)))
        ends = [end - 1 for end in accumulate(len(block.tokens) for block in blocks)]
        logits = self.model.logits(self.model.decode(state.cache, blocks)[ends])
        scores = F.pad(logits, (0, self.verifier_vocab_size - vocab_size), value=-math.inf)
        for guess, history, block, row_scores in zip(
            guesses, histories, blocks, scores, strict=True
        ):
            state.cache.keep(block.slot, block.paths[-1])
            state.cached_tokens[block.slot] = history
            guess.row.rules.apply(row_scores, history)
        confidence, tokens = scores.softmax(dim=-1).max(dim=-1)
        for guess, token, chance in zip(guesses, tokens.tolist(), confidence.tolist(), strict=True):
            guess.tokens.append(token)
            guess.confidence.append(chance)
            guess.chance *= chance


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
