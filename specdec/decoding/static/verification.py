"""The twin of `decoding/verification.py` in tensors: from raw drafts to each row's new tokens."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from specdec.decoding.acceptance import AcceptanceRule
from specdec.decoding.static.rules import DeviceRules
from specdec.model.cache import KVCache
from specdec.model.static import Extent, StaticPass
from specdec.model.transformer import EncoderDecoder


class Inputs(NamedTuple):
    """A block has a root and k draft tokens."""

    # [rows, keys]: the start token and the output, padded.
    histories: Tensor
    # [rows, 3]: the history's length, the source's, and the most draft tokens to verify.
    sizes: Tensor
    # [rows]
    min_confidence: Tensor
    # [rows, 1 + k]: by depth, what `forced_after` gives.
    forced: Tensor
    # A `Draft`'s, whatever they hold.
    tokens: Tensor
    lengths: Tensor
    parents: Tensor
    confidence: Tensor


def verify(
    model: EncoderDecoder,
    cache: KVCache,
    rules: DeviceRules,
    acceptance: AcceptanceRule,
    extent: Extent,
    *tensors: Tensor,
) -> tuple[Tensor, Tensor]:
    """Returns a float32 [rows, 4, 1 + k] for the host, and the kept states, [rows, 1 + k, width].

    The four are: whether each step of the path is kept, the token after it, that token's
    log-probability, and each of the block's tokens' chance (-1 for one that was not verified).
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
    acceptable, own = acceptance.judge(scores, tree.tokens[:, 1:].flatten(), judged_by.flatten())
    acceptable = F.pad(acceptable.view(len(rows), size - 1), (1, 0), value=True)

    is_kept = tree.all_the_way(acceptable & tree.is_verified)
    end = tree.depths.masked_fill(~is_kept, -1).argmax(dim=1, keepdim=True)
    is_off_path, path = (~tree.ancestors[rows, end][:, 0]).byte().sort(dim=1, stable=True)
    is_step = is_off_path == 0
    drafted = tree.tokens.gather(1, path).roll(-1, dims=1)
    following = drafted.where(F.pad(is_step[:, 1:], (0, 1)), own[end + size * rows])
    log_probs = logits.log_softmax(dim=1)[path + size * rows, following]

    cells = starts[:, None] + torch.arange(size, device=rows.device)
    cache.target[:, rows, :, :, cells] = cache.target[:, rows, :, :, starts[:, None] + path]
    chances = tree.chances.masked_fill(~tree.is_verified, -1)
    summary = [part.float() for part in (is_step, following, log_probs, chances)]
    return torch.stack(summary, dim=1), states[rows, path]


class _Tree:
    """The blocks, [rows, 1 + k]. Unsound draft tokens keep their places, and are never kept."""

    def __init__(self, inputs: Inputs, rules: DeviceRules) -> None:
        lengths, _, limits = inputs.sizes.unbind(1)
        given = torch.cat([inputs.histories.gather(1, lengths[:, None] - 1), inputs.tokens], dim=1)
        self.tokens = given.clamp(0, len(rules.is_eos) - 1)
        indices = torch.arange(given.shape[1], device=given.device)
        parents = F.pad(inputs.parents + 1, (1, 0))
        has_parent = (parents >= 0) & (parents < indices)
        self.parents = parents * has_parent

        # [rows, 1 + k, 1 + k]. Each squaring doubles how far up it reaches.
        self.ancestors = (indices == self.parents[..., None]) | (indices == indices[:, None])
        for _ in range((len(indices) - 1).bit_length()):
            self.ancestors = self.ancestors.float() @ self.ancestors.float() > 0
        self.depths = self.ancestors.sum(dim=2) - 1

        confidence = F.pad(inputs.confidence.nan_to_num(0).clamp(0, 1), (1, 0), value=1.0)
        self.chances = confidence[:, None].masked_fill(~self.ancestors, 1).prod(dim=2)
        is_past_eos = rules.is_eos[self.tokens.gather(1, self.parents)] & (self.parents > 0)
        is_sound = has_parent & (given == self.tokens) & (indices <= inputs.lengths[:, None])
        is_wanted = is_sound & ~is_past_eos & (self.chances >= inputs.min_confidence[:, None])
        is_wanted = self.all_the_way(is_wanted | (indices == 0))
        self.is_verified = is_wanted & (is_wanted.cumsum(dim=1) <= limits[:, None] + 1)

    def all_the_way(self, holds: Tensor) -> Tensor:
        """Whether it holds for each token and all its ancestors."""
        return (holds[:, None] | ~self.ancestors).all(dim=2)

    def histories(self, before: Tensor, roots: Tensor) -> Tensor:
        """Each token's, [rows, 1 + k, keys], from the rows' and where their roots are in those."""
        keys, size = before.shape[1], self.tokens.shape[1]
        places = (roots[:, None] + self.depths)[:, None].masked_fill(~self.ancestors, keys)
        copies = F.pad(before, (0, 1))[:, None].expand(-1, size, -1)
        return copies.scatter(2, places, self.tokens[:, None].expand(-1, size, -1))[..., :keys]
