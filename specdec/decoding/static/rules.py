"""The logit rules for all the tokens of a pass at once, without reading any back."""

import math
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from specdec.decoding.logit_rules import LogitRules

FREE, FIRST_FREE = -1, -2
_ANY_TOKEN, _BEFORE_THE_START = -1, -2


def forced_after(rules: LogitRules, length: int) -> int:
    """What a row's own rules say of the next token goes by the length of its history alone."""
    if (token := rules.forced(range(length))) is not None:
        return token
    return FIRST_FREE if length == rules.first_free_place else FREE


def shared_part(rules: LogitRules) -> LogitRules:
    """Without what may differ from row to row: the first tokens, and the length limit."""
    return replace(
        rules, start_token=0, max_new_tokens=0, forced_first_token=None, forced_prefix=()
    )


class DeviceRules:
    """The twin of `LogitRules.apply`."""

    def __init__(self, rules: LogitRules, vocab_size: int, device: torch.device) -> None:
        def among(tokens: tuple[int, ...]) -> Tensor:
            return torch.isin(torch.arange(vocab_size), torch.tensor(tokens, dtype=torch.long))

        self._rules, self._size = rules, vocab_size
        self.is_eos = among(rules.eos_tokens).to(device)
        self._is_banned_first = among(rules.begin_suppress_tokens).to(device)
        losses = torch.zeros(vocab_size).masked_fill(among(rules.suppress_tokens), math.inf)
        for token, nats in rules.penalties:
            losses[token] += nats
        self._losses = losses.to(device)
        # [words, longest], flush right.
        longest = max(map(len, rules.bad_words_ids), default=0)
        words = [[_ANY_TOKEN] * (longest - len(word)) + [*word] for word in rules.bad_words_ids]
        self._bad_words = torch.tensor(words, device=device) if words else None

    def scores(self, logits: Tensor, histories: Tensor, lengths: Tensor, forced: Tensor) -> Tensor:
        """[n, vocabulary] logits, after [n, any] padded histories of [n] lengths.

        forced: [n], the token that must come next, or `FREE` or `FIRST_FREE`.
        """
        rules, ngram = self._rules, self._rules.no_repeat_ngram_size
        ends = torch.arange(histories.shape[1], device=logits.device)
        is_written = ends < lengths[:, None]
        if (penalty := rules.repetition_penalty) != 1:
            penalized = logits.clamp(max=0) * penalty + logits.clamp(min=0) / penalty
            logits = penalized.where(self._any_of(histories, is_written), logits)

        banned = self.is_eos & (lengths <= rules.min_new_tokens)[:, None]
        banned |= self._is_banned_first & (forced == FIRST_FREE)[:, None]
        if 0 < ngram <= len(ends):
            stems = histories.unfold(1, ngram, 1)[..., :-1]
            repeats = (stems == _last(histories, lengths, ngram - 1)[:, None]).all(dim=2)
            banned |= self._any_of(histories[:, ngram - 1 :], repeats & is_written[:, ngram - 1 :])
        if self._bad_words is not None:
            stems = self._bad_words[:, :-1]
            fits = (stems == _last(histories, lengths, stems.shape[1])[:, None]) | (
                stems == _ANY_TOKEN
            )
            banned |= self._any_of(self._bad_words[:, -1].expand(len(logits), -1), fits.all(dim=2))

        free = (logits - self._losses).masked_fill(banned, -math.inf)
        is_other = torch.arange(self._size, device=logits.device) != forced[:, None]
        return free.where(
            forced[:, None] < 0, torch.zeros_like(free).masked_fill(is_other, -math.inf)
        )

    def _any_of(self, tokens: Tensor, counts: Tensor) -> Tensor:
        """[n, any] tokens and whether each counts -> [n, vocabulary]."""
        marks = counts.new_zeros(len(tokens), self._size + 1)
        return marks.scatter(1, tokens.masked_fill(~counts, self._size), True)[:, :-1]


def _last(histories: Tensor, lengths: Tensor, count: int) -> Tensor:
    """[n, count]"""
    places = lengths[:, None] + torch.arange(count, device=lengths.device)
    return F.pad(histories, (count, 0), value=_BEFORE_THE_START).gather(1, places)
