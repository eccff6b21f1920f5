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
from specdec.kernels.fusion import fused
from specdec.model.blocks import on_host, to_device

# In the place of a forced token. `FIRST_FREE` marks the first position that nothing forces.
FREE, FIRST_FREE = -1, -2
_NO_TOKEN, _BEFORE_THE_START = -1, -2
_CPU = torch.device("cpu")

# A request's rules, and the history that the next token follows.
Context = tuple[LogitRules, Sequence[int]]
# `histories`, `positions` and `forced`, as `TensorRules` describes them.
RuleInputs = tuple[Tensor, Tensor, Tensor | None]


class TensorRules:
    """The rules that a batch shares. No method reads a value back from the device.

    histories: [n, any], padded, each with the start token. Without `reads_history`, any will do.
    positions: [n], that of each history's last token.
    forced: [n], from `forced_ahead`. None stands for `FREE` in all rows.
    """

    def __init__(self, rules: LogitRules, device: torch.device) -> None:
        self.given = rules
        self.reads_history = bool(
            rules.repetition_penalty != 1 or rules.no_repeat_ngram_size or rules.bad_words_ids
        )
        # Whether only a forced token can change a score.
        self.are_idle = rules == LogitRules(
            0, rules.eos_tokens, 0, forced_last_token=rules.forced_last_token
        )
        self.eos = to_device(rules.eos_tokens, device)
        self.suppressed = to_device(rules.suppress_tokens, device)
        self.suppressed_first = to_device(rules.begin_suppress_tokens, device)
        self.penalized = to_device([token for token, _ in rules.penalties], device)
        self.penalties = to_device([nats for _, nats in rules.penalties], device, np.float32)
        # [words, longest], flush right.
        longest = max(map(len, rules.bad_words_ids), default=0)
        words = [[_NO_TOKEN] * (longest - len(word)) + [*word] for word in rules.bad_words_ids]
        self.bad_words = to_device(words, device)

    def needs_forced(self, forced: Iterable[Sequence[int]], always: bool = False) -> bool:
        """Whether `scores` needs the forced tokens. With `always`, any active rule needs them."""
        if self.given.begin_suppress_tokens or (always and not self.are_idle):
            return True
        return max(map(max, forced)) >= 0

    @fused()
    def scores(
        self, logits: Tensor, histories: Tensor, positions: Tensor, forced: Tensor | None
    ) -> Tensor:
        """[n, vocabulary] logits -> new scores."""
        scores = logits.clone(memory_format=torch.contiguous_format)
        if (penalty := self.given.repetition_penalty) != 1:
            seen = histories.where(_is_written(histories, positions), histories[:, :1])
            before = scores.gather(1, seen)
            scores.scatter_(1, seen, before.clamp(max=0) * penalty + before.clamp(min=0) / penalty)
        if self.given.penalties:
            scores.index_add_(1, self.penalized, self.penalties.expand(len(scores), -1), alpha=-1)
        if (bans := self.bans(histories, positions, forced)) is not None:
            losses = torch.where(bans >= 0, -math.inf, 0.0)
            scores.scatter_add_(1, bans.clamp(min=0), losses)
        if forced is None:
            return scores
        # A forced token outranks every ban.
        is_forced, token = forced[:, None] >= 0, forced[:, None].clamp(min=0)
        own = scores.gather(1, token).masked_fill_(is_forced, 0)
        return scores.add_(torch.where(is_forced, -math.inf, 0.0)).scatter_(1, token, own)

    def bans(self, histories: Tensor, positions: Tensor, forced: Tensor | None) -> Tensor | None:
        """[n, any]: the tokens that must not come next, padded with -1. None if there are none."""
        rules, ngram = self.given, self.given.no_repeat_ngram_size
        bans = []
        if rules.suppress_tokens:
            bans.append(self.suppressed.expand(len(positions), -1))
        if rules.min_new_tokens:
            bans.append(self.eos.where(positions[:, None] < rules.min_new_tokens, _NO_TOKEN))
        if rules.begin_suppress_tokens and forced is not None:
            bans.append(self.suppressed_first.where(forced[:, None] == FIRST_FREE, _NO_TOKEN))
        if 0 < ngram <= histories.shape[1]:
            stems = histories.unfold(1, ngram, 1)[..., :-1]
            repeats = (stems == _last(histories, positions, ngram - 1)[:, None]).all(dim=2)
            repeats &= _is_written(histories, positions)[:, ngram - 1 :]
            bans.append(histories[:, ngram - 1 :].where(repeats, _NO_TOKEN))
        if rules.bad_words_ids:
            stems = self.bad_words[:, :-1]
            matches = stems == _last(histories, positions, stems.shape[1])[:, None]
            fits = (matches | (stems == _NO_TOKEN)).all(dim=2)
            bans.append(self.bad_words[:, -1].where(fits, _NO_TOKEN))
        return torch.cat(bans, dim=1) if bans else None

    def is_eos(self, tokens: Tensor) -> Tensor:
        return (tokens[..., None] == self.eos).any(dim=-1)

    def inputs(self, contexts: Sequence[Context], width: int = 0) -> RuleInputs:
        """On the host. A `width` for the histories fixes the shapes, as a graph needs."""
        lengths = [len(history) for _, history in contexts]
        histories = np.zeros((len(lengths), (width or max(lengths)) * self.reads_history), np.int64)
        for row, (_, history) in zip(
            histories, contexts if self.reads_history else (), strict=False
        ):
            row[: len(history)] = history
        forced = [forced_ahead(rules, len(history), 1) for rules, history in contexts]
        needed = on_host(forced)[:, 0] if self.needs_forced(forced, always=bool(width)) else None
        return on_host(histories), on_host([length - 1 for length in lengths]), needed


def tensor_rules(rules: LogitRules, device: torch.device) -> TensorRules:
    """Requests with an equal `shared_part` get one object, so they can replay the same graphs."""
    return _cached_rules(rules.shared_part(), device)


_cached_rules = lru_cache(maxsize=32)(TensorRules)


def forced_ahead(rules: LogitRules, length: int, count: int) -> list[int]:
    """For a history of this length and each longer one: the token that must follow, if any."""
    if len(rules.forced_prefix) + 2 < length <= rules.max_new_tokens - count:
        return [FREE] * count
    return [_forced_after(rules, longer) for longer in range(length, length + count)]


def _forced_after(rules: LogitRules, length: int) -> int:
    if (token := rules.forced(range(length))) is not None:
        return token
    return FIRST_FREE if length == rules.first_free_position else FREE


def ruled_scores(logits: Tensor, contexts: Iterable[Context]) -> Tensor:
    """`TensorRules.scores` from the host: each row has its own rules and history.

    If no rule acts, the result is `logits` itself.
    """
    groups: dict[TensorRules, dict[int, Context]] = defaultdict(dict)
    for row, context in enumerate(contexts):
        groups[tensor_rules(context[0], logits.device)][row] = context
    if len(groups) == 1:
        [(rules, own)] = groups.items()
        if rules.are_idle and all(each.forced(history) is None for each, history in own.values()):
            return logits
        histories, positions, forced = rules.inputs(list(own.values()))
        device, forced = logits.device, None if forced is None else forced.to(logits.device)
        return rules.scores(logits, histories.to(device), positions.to(device), forced)
    scores = torch.empty_like(logits)
    for own in groups.values():
        scores[list(own)] = ruled_scores(logits[list(own)], own.values())
    return scores


def banned_tokens(rules: LogitRules, histories: Sequence[Sequence[int]]) -> list[list[int]]:
    """`TensorRules.bans` from the host."""
    own = tensor_rules(rules, _CPU)
    bans = None if own.are_idle else own.bans(*own.inputs([(rules, h) for h in histories]))
    rows = [[]] * len(histories) if bans is None else bans.tolist()
    return [[token for token in row if token >= 0] for row in rows]


def _is_written(histories: Tensor, positions: Tensor) -> Tensor:
    return torch.arange(histories.shape[1], device=positions.device) <= positions[:, None]


def _last(histories: Tensor, positions: Tensor, count: int) -> Tensor:
    """Each history's last tokens, [n, count]."""
    columns = positions[:, None] + torch.arange(1, count + 1, device=positions.device)
    return F.pad(histories, (count, 0), value=_BEFORE_THE_START).gather(1, columns)
