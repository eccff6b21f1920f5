"""Judge a pass's blocks in PyTorch, and find each row's accepted path. round.h does so in C."""

from collections.abc import Hashable
from typing import NamedTuple

import torch
from torch import Tensor

from specdec.decoding.acceptance import AcceptanceRule, CustomRule, Draws, Verdicts
from specdec.decoding.request import Request
from specdec.decoding.step import Accepted
from specdec.decoding.tensor_blocks import Trees
from specdec.decoding.tensor_rules import TensorRules, tensor_rules
from specdec.kernels.fusion import fused
from specdec.model.blocks import Ragged
from specdec.model.recording import Graphs


class Judge(NamedTuple):
    """How a batch's blocks are judged."""

    rules: TensorRules
    acceptance: AcceptanceRule
    log_prob_temperature: float

    @classmethod
    def of(cls, request: Request, device: torch.device) -> "Judge":
        settings, rules = request.settings, tensor_rules(request.rules, device)
        assert not isinstance(settings.acceptance, CustomRule)
        return cls(rules, settings.acceptance, settings.log_prob_temperature)

    @staticmethod
    def key(request: Request) -> Hashable:
        """Requests can be judged together only if this is equal."""
        settings, sampling = request.settings, request.settings.sampling
        rules, shaping = request.rules.shared_part(), sampling and sampling.shaping
        return rules, settings.acceptance, settings.log_prob_temperature, shaping

    def verdicts(
        self,
        logits: Tensor,
        layout: Ragged,
        trees: Trees,
        starts: Tensor,
        forced: Tensor | None,
        histories: Tensor,
        draws: Draws | None,
    ) -> Verdicts:
        """`logits` are [tokens, vocabulary], laid out by `layout`.

        forced: [rows, size], from `forced_ahead`. None if no token of the pass is forced.
        histories: [rows, any], with a column to spare. They are read only if a rule needs them.
        """
        if forced is not None or not self.rules.are_idle:
            positions = starts[:, None] + trees.depths
            if self.rules.reads_history:
                histories = layout.unpad(trees.histories(histories, positions))
            if forced is not None:
                forced = layout.unpad(forced.gather(1, trees.depths))
            logits = self.rules.scores(logits, histories, layout.unpad(positions), forced)
        return self.acceptance.judge(logits, layout, trees, draws)


@fused(writes=lambda stores, *_: stores, is_uneven=True)
def accept(
    stores: tuple[Tensor, ...],
    starts: Tensor,
    trees: Trees,
    verdicts: Verdicts,
    layout: Ragged,
    states: Tensor,
    logits: Tensor,
    temperature: float,
    graphs: Graphs,
) -> tuple[Tensor, Tensor]:
    """Find each row's longest path of acceptable tokens, and add it to the row's history.

    stores: the rows' part of `Histories.stores`, or nothing if they are not kept.

    Returns the paths, [rows, steps], which past their ends hold each step's own index. And a
    summary in float32, so that the host reads it at once, [rows, size + 1 + 3 * steps]: the block's
    path probabilities, the path's length, the path, the token that follows each step, and that
    token's log-probability.
    """
    acceptable, following = verdicts
    if trees.tokens.shape[1] == 1:  # without drafts, there is no path to look for
        last, path, steps = trees.depths, trees.depths, trees.depths
    else:
        # No token is on another's path if it is padding, and padding has the root's depth.
        are_acceptable = (trees.ancestors[..., 1:] <= acceptable[:, None, 1:]).all(dim=2)
        last, end = (trees.depths * are_acceptable).max(dim=1, keepdim=True)
        steps = trees.indices[:, : 1 + graphs.most(last, trees.tokens.shape[1] - 1)]
        on_path = trees.ancestors.take_along_dim(end[..., None], dim=1)[:, 0]
        path = torch.searchsorted(on_path.cumsum(dim=1), steps + 1).where(steps <= last, steps)
        drafted = trees.tokens.gather(1, path).roll(-1, dims=1)
        following = drafted.where(steps < last, following.gather(1, path))

    places = trees.places.gather(1, path).view(-1)
    chosen = logits.index_select(0, places)
    chosen = chosen if temperature == 1 else chosen / temperature
    log_probs = chosen.log_softmax(dim=1).gather(1, following.view(-1, 1)).view_as(path)
    if stores:
        positions = steps + (starts + 1)[:, None]
        stores[0].scatter_(1, positions, following)
        added = states.index_select(0, places).view(*path.shape, -1)
        stores[1].scatter_(1, positions[..., None].expand_as(added), added)
    return path, torch.cat([trees.path_probs, last + 1, path, following, log_probs], dim=1)


def read_summary(summary: list[float], request: Request) -> Accepted:
    """From one row of the summary of `accept`, without its path probabilities.

    The result's `rows` index the request's part of `Histories.states`.
    """
    count, steps = int(summary[0]), len(summary) // 3
    path, tokens, log_probs = (summary[1 + part * steps :][:count] for part in range(3))
    if count > 1 and tokens[-2] in request.rules.eos_tokens:  # no token follows an accepted EOS
        del tokens[-1], log_probs[-1]
    positions = slice(len(request.tokens), len(request.tokens) + len(tokens))
    return Accepted(list(map(int, path)), list(map(int, tokens)), log_probs, positions)
