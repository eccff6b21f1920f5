"""Verify, accept and commit in tensors of fixed shapes, so that it can all be one CUDA graph."""

import math
from dataclasses import replace
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from specdec.decoding.acceptance import AcceptanceRule
from specdec.decoding.logit_rules import LogitRules
from specdec.model.cache import KVCache
from specdec.model.graphs import Extent, StaticPass
from specdec.model.transformer import EncoderDecoder

FREE, FIRST_FREE = -1, -2
_ANY_TOKEN, _BEFORE_THE_START = -1, -2


def forced_after(rules: LogitRules, length: int) -> int:
    """The token that must follow a history of this length, or `FREE` or `FIRST_FREE`."""
    if (token := rules.forced(range(length))) is not None:
        return token
    return FIRST_FREE if length == rules.first_free_position else FREE


def shared_part(rules: LogitRules) -> LogitRules:
    """Without what may differ within a batch: the first tokens, and the length limit."""
    return replace(
        rules, start_token=0, max_new_tokens=0, forced_first_token=None, forced_prefix=()
    )


class DeviceRules:
    """`LogitRules.apply` for all the tokens of a pass at once, without reading any back."""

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
    positions = lengths[:, None] + torch.arange(count, device=lengths.device)
    return F.pad(histories, (count, 0), value=_BEFORE_THE_START).gather(1, positions)


class Inputs(NamedTuple):
    """A block has a root and k draft tokens."""

    # [rows, keys]: the start token and the output, padded.
    histories: Tensor
    # [rows, 3]: the history's length, the source's, and the most draft tokens to verify.
    sizes: Tensor
    # [rows]
    thresholds: Tensor
    # [rows, 1 + k]: by depth, what `forced_after` gives.
    forced: Tensor
    # [rows, k] each, as in a `PaddedDraft`.
    tokens: Tensor
    parents: Tensor
    path_probs: Tensor


def verify(
    model: EncoderDecoder,
    cache: KVCache,
    rules: DeviceRules,
    acceptance: AcceptanceRule,
    extent: Extent,
    *tensors: Tensor,
) -> tuple[Tensor, Tensor]:
    """Returns a float32 [rows, 4, 1 + k] for the host, and the path's [rows, 1 + k, width] states.

    The four are: whether each step of the path is accepted, the token after it, that token's
    log-probability, and each block token's path probability (-1 if it was not verified).
    """
    inputs = Inputs(*tensors)
    lengths, source_lengths, _ = inputs.sizes.unbind(1)
    tree = _Tree(inputs, rules)
    rows = torch.arange(len(lengths), device=lengths.device)[:, None]
    size, starts = tree.tokens.shape[1], lengths - 1

    states = StaticPass(extent, starts, source_lengths, tree.ancestors).decode(
        model, cache, tree.tokens
    )
    logits = model.logits(states.flatten(0, 1))
    scores = rules.scores(
        logits,
        tree.histories(inputs.histories, starts).flatten(0, 1),
        (lengths[:, None] + tree.depths).flatten(),
        inputs.forced.gather(1, tree.depths).flatten(),
    )
    judged_by = (tree.parents + size * rows)[:, 1:]
    acceptable, next_tokens = acceptance.judge(
        scores, tree.tokens[:, 1:].flatten(), judged_by.flatten()
    )
    acceptable = F.pad(acceptable.view(len(rows), size - 1), (1, 0), value=True)

    is_accepted = tree.along_path(acceptable & tree.is_verified)
    end = tree.depths.masked_fill(~is_accepted, -1).argmax(dim=1, keepdim=True)
    is_off_path, path = (~tree.ancestors[rows, end][:, 0]).byte().sort(dim=1, stable=True)
    is_step = is_off_path == 0
    drafted = tree.tokens.gather(1, path).roll(-1, dims=1)
    following = drafted.where(F.pad(is_step[:, 1:], (0, 1)), next_tokens[end + size * rows])
    log_probs = logits.log_softmax(dim=1)[path + size * rows, following]

    cells = starts[:, None] + torch.arange(size, device=rows.device)
    cache.target[:, rows, :, :, cells] = cache.target[:, rows, :, :, starts[:, None] + path]
    path_probs = tree.path_probs.masked_fill(~tree.is_verified, -1)
    summary = [part.float() for part in (is_step, following, log_probs, path_probs)]
    return torch.stack(summary, dim=1), states[rows, path]


class _Tree:
    """The blocks, [rows, 1 + k]. Tokens that `trimmed` would drop stay, but are not verified."""

    def __init__(self, inputs: Inputs, rules: DeviceRules) -> None:
        lengths, _, limits = inputs.sizes.unbind(1)
        given = torch.cat([inputs.histories.gather(1, lengths[:, None] - 1), inputs.tokens], dim=1)
        self.tokens = given.clamp(0, len(rules.is_eos) - 1)
        indices = torch.arange(given.shape[1], device=given.device)
        parents = F.pad(inputs.parents, (1, 0))
        has_parent = (parents >= 0) & (parents < indices)
        self.parents = parents * has_parent

        # [rows, 1 + k, 1 + k]. Each squaring doubles how far up it reaches.
        self.ancestors = (indices == self.parents[..., None]) | (indices == indices[:, None])
        for _ in range((len(indices) - 1).bit_length()):
            self.ancestors = self.ancestors.float() @ self.ancestors.float() > 0
        self.depths = self.ancestors.sum(dim=2) - 1

        self.path_probs = F.pad(inputs.path_probs, (1, 0), value=1.0)
        is_past_eos = rules.is_eos[self.tokens.gather(1, self.parents)] & (self.parents > 0)
        is_valid = has_parent & (given == self.tokens)
        is_wanted = is_valid & ~is_past_eos & (self.path_probs >= inputs.thresholds[:, None])
        is_wanted = self.along_path(is_wanted | (indices == 0))
        self.is_verified = is_wanted & (is_wanted.cumsum(dim=1) <= limits[:, None] + 1)

    def along_path(self, holds: Tensor) -> Tensor:
        """Whether it holds for each token and all its ancestors."""
        return (holds[:, None] | ~self.ancestors).all(dim=2)

    def histories(self, before: Tensor, roots: Tensor) -> Tensor:
        """Each token's history, [rows, 1 + k, keys], from its row's and the root's position."""
        keys, size = before.shape[1], self.tokens.shape[1]
        positions = (roots[:, None] + self.depths)[:, None].masked_fill(~self.ancestors, keys)
        copies = F.pad(before, (0, 1))[:, None].expand(-1, size, -1)
        return copies.scatter(2, positions, self.tokens[:, None].expand(-1, size, -1))[..., :keys]
