"""The logit rules in PyTorch, for all the tokens of a pass at once. rules.h has them in C."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import lru_cache

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from specdec.decoding.logit_rules import LogitRules
from specdec.model.blocks import to_device

# In the place of a forced token. `FIRST_FREE` marks the first position that nothing forces.
FREE, FIRST_FREE = -1, -2
_NO_TOKEN, _BEFORE_THE_START = -1, -2
_CPU = torch.device("cpu")

# A request's rules, and the history that the next token follows.
Context = tuple[LogitRules, Sequence[int]]


class TensorRules:
    """The rules that a batch shares. No method reads a value back from the device.

    histories: [n, any], padded, each with the start token. Without `reads_history`, any will do.
    lengths: [n], those of the histories.
    forced: [n], what `forced_after` gives.
    """

    def __init__(self, rules: LogitRules, device: torch.device) -> None:
        self._rules = rules
        self.reads_history = bool(
            rules.repetition_penalty != 1 or rules.no_repeat_ngram_size or rules.bad_words_ids
        )
        # Whether only a forced token can change a score.
        self.are_idle = rules == LogitRules(
            0, rules.eos_tokens, 0, forced_last_token=rules.forced_last_token
        )
        self._eos = to_device(rules.eos_tokens, device)
        self._suppressed = to_device(rules.suppress_tokens, device)
        self._suppressed_first = to_device(rules.begin_suppress_tokens, device)
        self._penalized = to_device([token for token, _ in rules.penalties], device)
        self._penalties = to_device([nats for _, nats in rules.penalties], device, np.float32)
        # [words, longest], flush right.
        longest = max(map(len, rules.bad_words_ids), default=0)
        words = [[_NO_TOKEN] * (longest - len(word)) + [*word] for word in rules.bad_words_ids]
        self._bad_words = to_device(words, device)

    def scores(
        self,
        logits: Tensor,
        histories: Tensor,
        lengths: Tensor,
        forced: Tensor,
        forces: bool = True,
    ) -> Tensor:
        """[n, vocabulary] logits -> new scores. `forces` is whether any row may be forced."""
        scores = logits.clone(memory_format=torch.contiguous_format)
        if (penalty := self._rules.repetition_penalty) != 1:
            seen = histories.where(_is_written(histories, lengths), histories[:, :1])
            before = scores.gather(1, seen)
            scores.scatter_(1, seen, before.clamp(max=0) * penalty + before.clamp(min=0) / penalty)
        if self._rules.penalties:
            scores.index_add_(1, self._penalized, self._penalties.expand(len(scores), -1), alpha=-1)
        if (bans := self.bans(histories, lengths, forced)) is not None:
            losses = scores.new_zeros(bans.shape).masked_fill_(bans >= 0, -math.inf)
            scores.scatter_add_(1, bans.clamp(min=0), losses)
        if not forces:
            return scores
        # A forced token outranks every ban.
        is_forced, token = forced[:, None] >= 0, forced[:, None].clamp(min=0)
        own = scores.gather(1, token).masked_fill_(is_forced, 0)
        return scores.add_(torch.where(is_forced, -math.inf, 0.0)).scatter_(1, token, own)

    def bans(self, histories: Tensor, lengths: Tensor, forced: Tensor) -> Tensor | None:
        """[n, any]: the tokens that must not come next, padded with -1. None if there are none."""
        rules, ngram = self._rules, self._rules.no_repeat_ngram_size
        bans = []
        if rules.suppress_tokens:
            bans.append(self._suppressed.expand(len(lengths), -1))
        if rules.min_new_tokens:
            bans.append(self._eos.where(lengths[:, None] <= rules.min_new_tokens, _NO_TOKEN))
        if rules.begin_suppress_tokens:
            bans.append(self._suppressed_first.where(forced[:, None] == FIRST_FREE, _NO_TOKEN))
        if 0 < ngram <= histories.shape[1]:
            stems = histories.unfold(1, ngram, 1)[..., :-1]
            repeats = (stems == _last(histories, lengths, ngram - 1)[:, None]).all(dim=2)
            repeats &= _is_written(histories, lengths)[:, ngram - 1 :]
            bans.append(histories[:, ngram - 1 :].where(repeats, _NO_TOKEN))
        if rules.bad_words_ids:
            stems = self._bad_words[:, :-1]
            matches = stems == _last(histories, lengths, stems.shape[1])[:, None]
            fits = (matches | (stems == _NO_TOKEN)).all(dim=2)
            bans.append(self._bad_words[:, -1].where(fits, _NO_TOKEN))
        return torch.cat(bans, dim=1) if bans else None

    def is_eos(self, tokens: Tensor) -> Tensor:
        return (tokens[..., None] == self._eos).any(dim=-1)


def tensor_rules(rules: LogitRules, device: torch.device) -> TensorRules:
    """Requests with an equal `shared_part` get one object, so they can replay the same graphs."""
    return _cached_rules(rules.shared_part(), device)


_cached_rules = lru_cache(maxsize=32)(TensorRules)


def forced_after(rules: LogitRules, length: int) -> int:
    """The token that must follow a history of this length, or `FREE` or `FIRST_FREE`."""
    if (token := rules.forced(range(length))) is not None:
        return token
    return FIRST_FREE if length == rules.first_free_position else FREE


def padded_histories(histories: Sequence[Sequence[int]], width: int) -> np.ndarray:
    """[n, width]. A width of 0 leaves them out."""
    padded = np.zeros((len(histories), width), np.int64)
    for row, history in zip(padded, histories if width else (), strict=False):
        row[: len(history)] = history
    return padded


def ruled_scores(logits: Tensor, contexts: Iterable[Context]) -> Tensor:
    """`TensorRules.scores` from the host: each row has its own rules and history.

    If no rule acts, the result is `logits` itself.
    """
    groups: dict[TensorRules, dict[int, Context]] = defaultdict(dict)
    for row, context in enumerate(contexts):
        groups[tensor_rules(context[0], logits.device)][row] = context
    if len(groups) == 1:
        [(rules, own)] = groups.items()
        forces = any(each.forced(history) is not None for each, history in own.values())
        if rules.are_idle and not forces:
            return logits
        return rules.scores(logits, *_inputs(rules, list(own.values()), logits.device), forces)
    scores = torch.empty_like(logits)
    for own in groups.values():
        scores[list(own)] = ruled_scores(logits[list(own)], own.values())
    return scores


def banned_tokens(rules: LogitRules, histories: Sequence[Sequence[int]]) -> list[list[int]]:
    """`TensorRules.bans` from the host."""
    own = tensor_rules(rules, _CPU)
    bans = None if own.are_idle else own.bans(*_inputs(own, [(rules, h) for h in histories], _CPU))
    rows = [[]] * len(histories) if bans is None else bans.tolist()
    return [[token for token in row if token >= 0] for row in rows]


def _inputs(
    rules: TensorRules, contexts: list[Context], device: torch.device
) -> tuple[Tensor, Tensor, Tensor]:
    histories = [history for _, history in contexts]
    lengths = list(map(len, histories))
    forced = [forced_after(own, len(history)) for own, history in contexts]
    padded = padded_histories(histories, max(lengths) * rules.reads_history)
    return to_device(padded, device), to_device(lengths, device), to_device(forced, device)


def _is_written(histories: Tensor, lengths: Tensor) -> Tensor:
    return torch.arange(histories.shape[1], device=lengths.device) < lengths[:, None]


def _last(histories: Tensor, lengths: Tensor, count: int) -> Tensor:
    """Each history's last tokens, [n, count]."""
    positions = lengths[:, None] + torch.arange(count, device=lengths.device)
    return F.pad(histories, (count, 0), value=_BEFORE_THE_START).gather(1, positions)
