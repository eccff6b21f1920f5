"""The same code path on CUDA. These need no download, and skip where there is no GPU."""

import pytest
import torch
from reference import assert_greedy
from tiny import SENTENCES

import specdec

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize("name", ["bart", "t5-gated", "m2m100"])
def test_float32_is_greedy(name, tiny, reference):
    expected = [reference(name).greedy(text, max_new_tokens=24) for text in SENTENCES]
    for drafter in ("none", "copy", tiny(name, seed=1)):
        generator = specdec.load(tiny(name), drafter=drafter, device="cuda")
        results = generator.generate(SENTENCES, max_new_tokens=24, batch_size=5)
        for result, each in zip(results, expected, strict=True):
            assert_greedy(result, each)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_half_precision_is_close(dtype, tiny, reference):
    generator = specdec.load(tiny("bart"), dtype=dtype, device="cuda")
    for text, result in zip(
        SENTENCES, generator.generate(SENTENCES, max_new_tokens=2), strict=True
    ):
        expected = reference("bart").greedy(text, max_new_tokens=2)
        assert result.log_probs[0] == pytest.approx(expected.log_probs[0], abs=0.5)
