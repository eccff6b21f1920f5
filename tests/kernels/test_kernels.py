"""The packed linear layers against `nn.Linear`."""

import pytest
import torch
from reference import assert_greedy
from tiny import SENTENCES

import specdec
from specdec.kernels import linear as kernels
from specdec.kernels.linear import NativeLinear
from specdec.model.backend import Backend

HALF, ONEDNN = kernels.HalfStoredLinear, kernels.OneDnnLinear


def linear_with(weight, bias=True):
    layer = torch.nn.Linear(weight.shape[1], weight.shape[0], bias, dtype=weight.dtype)
    layer.weight.data = weight
    return layer.requires_grad_(False)


def random_weight(trained_in, dtype=torch.float32):
    weight = torch.randn(50, 70, generator=torch.Generator().manual_seed(0))
    weight[0, 0] = 3e-7  # too small for float16 to hold at bfloat16's precision
    return weight.to(trained_in).to(dtype)


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("trained_in", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_each_kernel_of_this_machine_matches_nn_linear(dtype, trained_in, bias):
    layer = linear_with(random_weight(trained_in, dtype), bias)
    tolerance = 1e-4 if dtype == torch.float32 else 0.13
    for kernel in Backend.choose("cpu").kernels(dtype):
        for rows in (1, 7, 40):
            inputs = torch.randn(rows, 140).to(dtype)[:, ::2]
            packed = kernels.pack(layer, [kernel])
            torch.testing.assert_close(packed(inputs), layer(inputs), atol=tolerance, rtol=0)


@pytest.mark.skipif(not torch.backends.cpu.get_cpu_capability().startswith("AVX"), reason="x86")
@pytest.mark.parametrize(
    ("trained_in", "kind"), [(torch.float16, HALF), (torch.bfloat16, HALF), (torch.float32, ONEDNN)]
)
def test_packing_changes_no_weight(trained_in, kind, either_kernels):
    layer = linear_with(random_weight(trained_in), bias=False)
    packed = kernels.pack(layer, Backend.choose("cpu").kernels(torch.float32))
    assert isinstance(packed, NativeLinear if Backend.choose("cpu").library else kind)
    assert torch.equal(packed(torch.eye(70)), layer.weight.T)


@pytest.mark.parametrize("odd_one", [1 + 2**-11, 2**-60, float("inf"), float("nan")])
def test_one_weight_that_does_not_fit_rules_out_half_storage(odd_one):
    weight = torch.ones(300, 8)
    weight[-1, -1] = odd_one
    assert HALF.if_exact(weight, None) is None


def test_decoding_works_where_the_fast_operators_are_missing(tiny, reference, monkeypatch):
    monkeypatch.setenv("SPECDEC_NATIVE", "0")
    monkeypatch.setattr(torch.ops, "mkldnn", object())
    monkeypatch.setattr(torch.ops, "quantized", object())
    assert Backend.choose("cpu").kernels(torch.float32) == []
    [result] = specdec.load(tiny("bart"), device="cpu").generate(SENTENCES[:1], max_new_tokens=20)
    assert_greedy(result, reference("bart").greedy(SENTENCES[0], max_new_tokens=20))


@pytest.mark.parametrize("size", [1e-3, 1, 1e6])
def test_an_embedding_table_is_halved_only_if_no_weight_changes(size):
    torch.manual_seed(0)
    table, tokens = (torch.randn(300, 16) * size).bfloat16().float(), torch.arange(300)
    halved = kernels.ScaledEmbedding.in_float16(table)
    assert halved.weight.nbytes == table.nbytes // 2
    assert torch.equal(halved(tokens), table)
    table[-1, -1] *= 1 + 2**-20
    assert kernels.ScaledEmbedding.in_float16(table) is None
