"""Judge a pass's blocks in PyTorch, and find each row's accepted path. round.h does so in C."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from specdec.decoding.acceptance import AcceptanceRule, Drafts
from specdec.decoding.drafting import PaddedDraft, RowTensors
from specdec.decoding.request import Request
from specdec.decoding.step import Accepted
from specdec.decoding.tensor_rules import TensorRules, tensor_rules
from specdec.model.blocks import Block, Ragged, ancestors_of, to_device
from specdec.model.recording import Graphs


class Trees(NamedTuple):
    """A pass's blocks, padded to [rows, size]. The fields are as in a `Block`."""

    tokens: Tensor
    # The root is its own parent.
    parents: Tensor
    # -1 for a token that is not to be verified.
    path_probs: Tensor
    # [rows, size, size]: whether the second token is on the path to the first.
    ancestors: Tensor

    @classmethod
    def of(cls, blocks: Sequence[Block], size: int, device: torch.device) -> "Trees":
        tokens, parents, path_probs = [], [], []
        for block in blocks:
            spare = size - len(block.tokens)
            # Padding repeats the root, as a token that the model never meets might overflow.
            tokens.append(block.tokens + block.tokens[:1] * spare)
            parents.append([0, *block.parents[1:]] + [0] * spare)
            path_probs.append(block.path_probs + [-1] * spare)
        return cls(
            to_device(tokens, device),
            to_device(parents, device),
            to_device(path_probs, device, np.float32),
            to_device(ancestors_of(blocks, size), device, bool),
        )

    @classmethod
    def trimmed(
        cls, draft: PaddedDraft, rows: RowTensors, rules: TensorRules, vocab_size: int
    ) -> "Trees":
        """For a draft that stays on the device. What the host would drop is masked instead."""
        _, newest, _, limits = rows.sizes.unbind(1)
        given = torch.cat([newest[:, None], draft.tokens], dim=1)
        tokens = given.where((given >= 0) & (given < vocab_size), newest[:, None])
        indices = torch.arange(given.shape[1], device=given.device)
        parents = F.pad(draft.parents, (1, 0))
        has_parent = (parents >= 0) & (parents < indices)
        parents = parents * has_parent

        # Each squaring doubles how far up the tree it reaches.
        ancestors = (indices == parents[..., None]) | (indices == indices[:, None])
        for _ in range((len(indices) - 1).bit_length()):
            ancestors = ancestors.float() @ ancestors.float() > 0

        path_probs = F.pad(draft.path_probs, (1, 0), value=1.0)
        is_past_eos = rules.is_eos(tokens.gather(1, parents)) & (parents > 0)
        is_valid = has_parent & (given == tokens) & ~is_past_eos
        is_wanted = _along_paths(is_valid & (path_probs >= rows.thresholds[:, None]), ancestors)
        is_verified = is_wanted & (is_wanted.cumsum(dim=1) <= limits[:, None] + 1)
        return cls(tokens, parents, path_probs.masked_fill(~is_verified, -1).float(), ancestors)

    def histories(self, before: Tensor, positions: Tensor) -> Tensor:
        """Each token's history, [rows, size, keys], from its row's and from its position."""
        keys, size = before.shape[1], self.tokens.shape[1]
        columns = positions[:, None].masked_fill(~self.ancestors, keys)
        copies = F.pad(before, (0, 1))[:, None].expand(-1, size, -1)
        return copies.scatter(2, columns, self.tokens[:, None].expand(-1, size, -1))[..., :keys]


class Verdicts(NamedTuple):
    # [rows, steps]: each accepted path as indices in its block, then other indices.
    path: Tensor
    # [rows, steps]: the same as rows of the pass's states.
    state_rows: Tensor
    # [rows, 1 + 3 * steps], in float32 so that the host reads it at once: the path's length, the
    # path, the token that follows each step, and that token's log-probability.
    summary: Tensor


class Judge(NamedTuple):
    """How a batch's blocks are judged."""

    rules: TensorRules
    acceptance: AcceptanceRule
    log_prob_temperature: float

    @classmethod
    def of(cls, request: Request, device: torch.device) -> "Judge":
        settings, rules = request.settings, tensor_rules(request.rules, device)
        return cls(rules, settings.acceptance, settings.log_prob_temperature)

    @staticmethod
    def key(request: Request) -> Hashable:
        """Requests can be judged together only if this is equal."""
        settings, sampling = request.settings, request.settings.sampling
        shaping = sampling and (sampling.temperature, sampling.top_k, sampling.top_p)
        rules = request.rules.shared_part()
        return rules, settings.acceptance, settings.log_prob_temperature, shaping

    def verdicts(
        self,
        logits: Tensor,
        layout: Ragged,
        trees: Trees,
        rows: RowTensors,
        graphs: Graphs,
        drafts: Drafts = (),
    ) -> Verdicts:
        """`logits` are [tokens, vocabulary], laid out by `layout`. Sampling needs the `drafts`."""
        depths = trees.ancestors.sum(dim=2) - 1
        scores = self._scores(logits, layout, trees, rows, depths, graphs.most(rows.forced, 0) >= 0)
        flat = layout.pad(torch.arange(len(logits), device=logits.device))
        edges = layout.unpad(trees.tokens), layout.unpad(flat.gather(1, trees.parents))
        acceptable, next_tokens = self.acceptance.judge(scores, *edges, drafts)
        if trees.tokens.shape[1] == 1:  # without drafts, there is no path to look for
            counts, path, following = depths + 1, depths, next_tokens[flat]
        else:
            acceptable = layout.pad(acceptable) & (trees.path_probs >= 0)
            reached = depths * _along_paths(acceptable, trees.ancestors)
            counts, end = reached.max(dim=1, keepdim=True)
            counts = counts + 1
            on_path = trees.ancestors.take_along_dim(end[..., None], dim=1)[:, 0]
            path = on_path.byte().argsort(dim=1, descending=True, stable=True)
            drafted = trees.tokens.gather(1, path).roll(-1, dims=1)
            following = drafted.where(path != end, next_tokens[flat.gather(1, end)])
            steps = graphs.most(counts, path.shape[1])
            path, following = path[:, :steps], following[:, :steps]

        state_rows = flat.gather(1, path)
        chosen = logits.index_select(0, state_rows.flatten())
        if self.log_prob_temperature != 1:
            chosen = chosen / self.log_prob_temperature
        log_probs = chosen.log_softmax(dim=1).gather(1, following.reshape(-1, 1)).view_as(path)
        return Verdicts(path, state_rows, torch.cat([counts, path, following, log_probs], dim=1))

    def _scores(
        self,
        logits: Tensor,
        layout: Ragged,
        trees: Trees,
        rows: RowTensors,
        depths: Tensor,
        forces: bool,
    ) -> Tensor:
        if self.rules.are_idle and not forces:
            return logits
        lengths, histories = rows.sizes[:, :1] + depths, rows.histories
        if self.rules.reads_history:
            histories = layout.unpad(trees.histories(histories, lengths - 1))
        forced = layout.unpad(rows.forced.gather(1, depths))
        return self.rules.scores(logits, histories, layout.unpad(lengths), forced, forces)


def read_summary(summary: list[float], row: int, request: Request) -> Accepted:
    """From one row of `Verdicts.summary`. Its `rows` index the states at `Verdicts.state_rows`."""
    count, steps = int(summary[0]), len(summary) // 3
    path, tokens, log_probs = (summary[1 + part * steps :][:count] for part in range(3))
    if count > 1 and tokens[-2] in request.rules.eos_tokens:  # no token follows an accepted EOS
        del tokens[-1], log_probs[-1]
    own = slice(row * steps, row * steps + len(tokens))
    return Accepted(list(map(int, path)), list(map(int, tokens)), log_probs, own)


def _along_paths(holds: Tensor, ancestors: Tensor) -> Tensor:
    """[rows, size]: whether it holds for each token and all its ancestors, apart from the root."""
    return (holds[:, None, 1:] | ~ancestors[..., 1:]).all(dim=2)
