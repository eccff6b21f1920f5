"""How the attached drafter points into its source.

Each source position offers its own token, to be copied, and a few glosses: the tokens that the
verifier's cross-attention would favour if it looked there. The output leaves a trail over the
positions whose offers it has taken, and the trail tells the pointer where to go on.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from specdec.model.ragged import Ragged

NO_TOKEN = -1
# A trail has four tracks. Three fade at these rates; the last counts an unbroken run of copies.
_FADING = (0.0, 0.6, 1.0)
_RUN_STEP, _RUN_FADING = 0.5, 0.75
_TRACKS = len(_FADING) + 1
# A position sees the trail on this many positions before and after it.
_BEFORE, _AFTER = 3, 1
_KEY_WIDTH = 64
# Finite, so that a row of padding has a softmax too.
_HIDDEN = -1e4
# These let a few updates move the logits far enough.
_TRAIL_GAIN, _USUAL_GLOSS_SCORE = 3.0, 4.0


@dataclass(frozen=True)
class Offers:
    """One source a row, padded: each tensor starts with [rows, longest]."""

    # [.., 1 + glosses]: the position's own token and its glosses. Padding holds 0.
    tokens: Tensor
    # Like `tokens`: how strong a trail each one leaves. Padding holds 0.
    strengths: Tensor
    # Like `tokens`: the glosses' scores.
    scores: Tensor
    # [.., 1 + glosses, width]: their output vectors.
    vectors: Tensor
    # [.., key width] and [.., width]
    keys: Tensor
    values: Tensor

    def empty_trails(self) -> Tensor:
        """[rows, tracks, longest]"""
        return self.strengths.new_zeros(len(self.tokens), _TRACKS, self.tokens.shape[1])

    def follow(self, trails: Tensor, tokens: Tensor, rows: Tensor | slice) -> Tensor:
        """[n, tracks, longest] trails, after one more of [n] tokens each, over these rows."""
        taken = (self.tokens[rows] == tokens[:, None, None]) * self.strengths[rows]
        hits = taken.amax(dim=2)[:, None]
        hits = hits * hits.sum(dim=2, keepdim=True).clamp(min=1).rsqrt()  # common tokens say less
        faded = torch.stack([trails[:, track] * rate for track, rate in enumerate(_FADING)], dim=1)
        runs = taken[:, None, :, 0] * (_RUN_STEP + _RUN_FADING * F.pad(trails[:, -1:], (1, -1)))
        return torch.cat([faded.maximum(hits), runs], dim=1)

    @classmethod
    def join(cls, parts: Sequence["Offers"], length: int = 0) -> "Offers":
        """Padded to the longest, or to `length`."""
        length = length or max(part.tokens.shape[1] for part in parts)

        def padded(tensor: Tensor) -> Tensor:
            return F.pad(tensor, (*[0, 0] * (tensor.dim() - 2), 0, length - tensor.shape[1]))

        fields = zip(*(vars(part).values() for part in parts), strict=True)
        return cls(*(torch.cat([padded(tensor) for tensor in tensors]) for tensors in fields))


class Pointer(nn.Module):
    def __init__(self, width: int, glosses: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.query, self.key = nn.Linear(width, _KEY_WIDTH), nn.Linear(width, _KEY_WIDTH)
        self.trail_weights = nn.Linear(width, _TRACKS * (_BEFORE + 1 + _AFTER))
        self.out = nn.Linear(width, width, bias=False)
        # For each rank of offer: a bias, and the weight of its score.
        self.rank_weights = nn.Linear(width, 2 * (1 + glosses))

    def offers(
        self, states: Tensor, tokens: Tensor, gloss_scores: Tensor, vectors: Tensor, layout: Ragged
    ) -> Offers:
        """From sources that lie end to end. Each argument starts with [source tokens]."""
        strengths = F.pad(((gloss_scores - gloss_scores[:, :1]) / 2).exp(), (1, 0), value=1.0)
        scores = F.pad(gloss_scores - _USUAL_GLOSS_SCORE, (1, 0))
        flat = (tokens, strengths, scores, vectors, self.key(states), states)
        return Offers(*map(layout.pad, flat))

    def point(
        self, states: Tensor, trails: Tensor, offers: Offers, layout: Ragged
    ) -> tuple[Tensor, Tensor]:
        """Each position's log-probability, [queries, longest], and what is read there."""
        states = self.norm(states)
        by_content = _products(self.query(states), offers.keys, layout) * _KEY_WIDTH**-0.5
        nearby = F.pad(trails, (_BEFORE, _AFTER)).unfold(2, trails.shape[2], 1).flatten(1, 2)
        by_trail = (self.trail_weights(states)[:, None] @ nearby)[:, 0] * _TRAIL_GAIN
        is_padding = offers.strengths[layout.rows, :, 0] == 0
        pointed = (by_content + by_trail).masked_fill(is_padding, _HIDDEN).log_softmax(dim=1)
        return pointed, self.out(_products(pointed.exp(), offers.values.mT, layout))

    def logits(self, states: Tensor, pointed: Tensor, offers: Offers, layout: Ragged) -> Tensor:
        """[queries, longest * (1 + glosses)]. They share a softmax with the vocabulary's."""
        bias, weight = self.rank_weights(states)[:, None].chunk(2, dim=2)
        by_place = pointed[:, :, None] + bias + weight * offers.scores[layout.rows]
        return by_place.flatten(1) + _products(states, offers.vectors.flatten(1, 2), layout)


def _products(queries: Tensor, keys: Tensor, layout: Ragged) -> Tensor:
    """[queries, width] with their own row of [rows, n, width] -> [queries, n]."""
    return layout.unpad(layout.pad(queries) @ keys.mT)


class Choices:
    """All that each row can draft: the frequent tokens, and those of its source."""

    def __init__(self, vocabulary: Tensor, offers: Offers) -> None:
        """`vocabulary` holds rising ids."""
        own = offers.tokens[:, :, 0]
        self.tokens = torch.cat([vocabulary.expand(len(own), -1), own], dim=1)
        # Each offer's column in `tokens`: the first that holds its token.
        frequent = torch.searchsorted(vocabulary, offers.tokens).clamp(max=len(vocabulary) - 1)
        rare = len(vocabulary) + (own[:, :, None] == own[:, None]).byte().argmax(2, keepdim=True)
        self.columns = frequent.where(vocabulary[frequent] == offers.tokens, rare).flatten(1)

    def likeliest(
        self, vocabulary_logits: Tensor, offer_logits: Tensor, rows: Tensor, count: int
    ) -> tuple[Tensor, Tensor]:
        """Probabilities and ids, [queries, count] each. A token has those of all its offers."""
        size = vocabulary_logits.shape[1]
        shares = torch.cat([vocabulary_logits, offer_logits], dim=1).softmax(dim=1)
        by_token = F.pad(shares[:, :size], (0, self.tokens.shape[1] - size))
        by_token.scatter_add_(1, self.columns[rows], shares[:, size:])
        probabilities, columns = by_token.topk(min(count, size))
        return probabilities, self.tokens[rows[:, None], columns]
