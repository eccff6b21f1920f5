import math

import pytest
import torch
from tiny import SENTENCES

from specdec.decoding.acceptance import Relaxed, Strict
from specdec.decoding.tensor_blocks import Trees
from specdec.model.blocks import Block, Ragged

SCORES = torch.tensor([[4.0, 5.0, 4.5, 1.0, -math.inf]])


@pytest.mark.parametrize(
    ("rule", "acceptable"),
    [
        (Strict(), [1]),
        (Relaxed(beta=2, tau=10), [1, 2]),
        (Relaxed(beta=3, tau=1.0), [0, 1, 2]),  # tau is inclusive
        (Relaxed(beta=3, tau=0.99), [1, 2]),
        (Relaxed(beta=5, tau=0), [1]),
        (Relaxed(beta=99, tau=1e300), [0, 1, 2, 3]),  # never the banned token
    ],
)
def test_which_tokens_are_acceptable(rule, acceptable):
    block = Block.root(0, 0)
    for token in range(5):
        block.add(token, 0, 1.0)
    layout, trees = Ragged([6], SCORES.device), Trees.of([block], [6])
    verdicts, own = rule.judge(SCORES.repeat(6, 1), layout, trees, None)
    assert verdicts[0, 1:].nonzero().flatten().tolist() == acceptable
    assert own.tolist() == [[1] * 6]


def test_relaxed_output_does_not_depend_on_the_rest_of_the_batch(bart):
    options = {"beta": 100, "tau": 5, "max_new_tokens": 30}
    alone, together = (bart.generate(SENTENCES, batch_size=size, **options) for size in (1, 5))
    strict = bart.generate(SENTENCES, max_new_tokens=30)
    assert [r.token_ids for r in alone] == [r.token_ids for r in together]
    assert [r.token_ids for r in alone] != [r.token_ids for r in strict]
