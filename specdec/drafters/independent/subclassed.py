"""Draft with a subclass of `SpecDrafter`, through the methods that it was trained with."""

from collections.abc import Sequence

from torch import Tensor

from specdec.decoding.drafting import Proposer, Row
from specdec.drafters.independent.model import MASK_TOKEN, EncodedSources, SpecDrafter
from specdec.drafters.tensor_tree import MOST_GUESSES
from specdec.drafters.trees import Tree
from specdec.model.blocks import Block, to_device


class SubclassDrafter(Proposer):
    """The stock drafters rebuild the network in C or in a graph, and would bypass a subclass."""

    def __init__(self, model: SpecDrafter) -> None:
        self._model = model
        self._sources: dict[int, EncodedSources] = {}

    def start(self, rows: Sequence[Row]) -> None:
        model = self._model
        for row in rows:
            source = row.request.source[: model.config.model.encoder.max_positions]
            self._sources[row.slot] = model.encode(to_device(source, model.device), [len(source)])

    def draft(self, rows: Sequence[Row]) -> list[Block]:
        return list(map(self._draft, rows))

    def _draft(self, row: Row) -> Block:
        model, known = self._model, row.tokens[1:]
        if not (masks := model.mask_count(row.tokens)):
            return row.empty_block()
        tokens = to_device(known + [MASK_TOKEN] * masks, model.device)
        masked = to_device([0] * len(known) + [1] * masks, model.device).bool()
        states = model.decode(self._sources[row.slot], tokens, masked, [len(tokens)])
        probabilities = model.logits(states[len(known) :]).softmax(dim=1)
        return (_tree if row.request.settings.allows_trees else _chain)(row, probabilities)


def _chain(row: Row, probabilities: Tensor) -> Block:
    """Each mask's top token. `probabilities` is [masks, vocabulary]."""
    block, best = row.empty_block(), probabilities.max(dim=1)
    for token, probability in zip(best.indices.tolist(), best.values.tolist(), strict=True):
        block.add(token, len(block.tokens) - 1, block.path_probs[-1] * probability)
    return block


def _tree(row: Row, probabilities: Tensor) -> Block:
    tree, best = Tree(row), probabilities.topk(min(MOST_GUESSES, probabilities.shape[1]))

    def allowed(index: int, banned: list[int]) -> dict[int, float]:
        node = tree.frontier[index]
        dropped = {*banned, *(node.history[-1:] if node.parent else ())}
        left = max(1 - sum(guesses.get(token, 0) for token in dropped), 1e-6)
        return {token: each / left for token, each in guesses.items() if token not in dropped}

    for tokens, values in zip(best.indices.tolist(), best.values.tolist(), strict=True):
        guesses = dict(zip(tokens, values, strict=True))
        if tree.frontier:
            tree.grow(allowed)
    return tree.block()
