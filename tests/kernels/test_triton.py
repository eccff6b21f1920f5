"""Each Triton kernel against its PyTorch form, at odd shapes: on a GPU, or under the interpreter.

The kernels that serve one drafter meet their PyTorch forms in test_fusion.py's whole decodes.
"""

import json
import math
import os
import random
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from gpu_tools import DEVICE, downloads
from scripted import running_row
from torch import nn

import specdec
from specdec.decoding.acceptance import Verdicts
from specdec.decoding.logit_rules import LogitRules
from specdec.decoding.ranking import top_k
from specdec.decoding.tensor_blocks import PaddedDraft, Trees, fill
from specdec.decoding.tensor_drafting import RowTensors
from specdec.decoding.tensor_rules import TensorRules
from specdec.decoding.verification import accept
from specdec.drafters.tensor_tree import Frontier, bare_roots, grown
from specdec.kernels.fusion import Fusion, tensors_in
from specdec.kernels.gpu_linear import linear
from specdec.model.attention import Ancestry, Mask, TreeMask, attend
from specdec.model.blocks import Block, Ragged
from specdec.model.cache import close_gaps
from specdec.model.layers import ACTIVATIONS, Widened, activate, add_norm
from specdec.model.recording import Graphs

pytest.importorskip("triton")

# The interpreter multiplies matrices wrongly in bfloat16.
TOLERANCES = {torch.float32: 2e-5, torch.float16: 5e-3} | (
    {torch.bfloat16: 4e-2} if DEVICE.type == "cuda" else {}
)
each_dtype = pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
RULES = LogitRules(
    start_token=0,
    eos_tokens=(2, 3),
    max_new_tokens=9,
    min_new_tokens=4,
    forced_last_token=2,
    no_repeat_ngram_size=2,
    repetition_penalty=1.3,
    bad_words_ids=((5,), (4, 6), (1, 4, 7)),
    suppress_tokens=(8,),
    begin_suppress_tokens=(1,),
    penalties=((4, 0.5), (9, 2.0)),
)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    random.seed(0)
    with torch.no_grad():
        yield


def normal(*shape, dtype=torch.float32):
    return torch.randn(shape).to(DEVICE, dtype)


def integers(values):
    return torch.tensor(values, device=DEVICE)


def send(message):
    return Graphs(DEVICE).send(message)


def assert_agrees(operation, *arguments, written=(), tolerance=2e-5):
    """Returns the result of the PyTorch form."""
    before = [tensor.clone() for tensor in written]
    result = operation(*arguments)
    expected = [tensor.clone() for tensor in tensors_in((result, *written))]
    for tensor, old in zip(written, before, strict=True):
        tensor.copy_(old)
    kernels = sys.modules.get(name := f"{operation.__module__}_triton") or pytest.importorskip(name)
    with Fusion().active(checks=False):
        found = getattr(kernels, operation.__name__)(*arguments)
    assert found is not NotImplemented
    torch.testing.assert_close(
        tensors_in((found, *written)), expected, atol=tolerance, rtol=tolerance
    )
    return result


def random_blocks(sizes, vocabulary=11):
    blocks = [Block.root(slot, 1) for slot in range(len(sizes))]
    for block, size in zip(blocks, sizes, strict=True):
        for index in range(1, size):
            parent = random.choice([index - 1, index - 1, random.randrange(index)])
            block.add(random.randrange(vocabulary), parent, 0.9**index)
    return blocks


@each_dtype
@pytest.mark.parametrize("norm", [nn.LayerNorm, nn.RMSNorm])
@pytest.mark.parametrize("has_change", [True, False])
def test_the_residual_with_its_norm(norm, has_change, dtype):
    norm = norm(37, eps=1e-3).to(DEVICE, dtype)
    for weight in norm.parameters():
        weight.normal_()
    states, change = normal(2, 3, 37, dtype=dtype) + 1
    assert_agrees(
        add_norm, states, change if has_change else None, norm, tolerance=TOLERANCES[dtype]
    )


def test_t5s_residual_stays_in_float32():
    norm = Widened(nn.RMSNorm(37, eps=1e-6).to(DEVICE), torch.float16)
    states, change = normal(3, 37, dtype=torch.float16), 1e6 * normal(3, 37)
    sums, normed = assert_agrees(add_norm, states, change, norm, tolerance=2e-3)
    assert (sums.dtype, normed.dtype) == (torch.float32, torch.float16)


@pytest.mark.parametrize("shape", [(1,), (9,), (3, 7), (37,)])
@pytest.mark.parametrize("has_bias", [True, False])
def test_a_product_with_few_rows(shape, has_bias):
    inputs, weight = normal(*shape, 2 * 301)[..., ::2], normal(11, 301) / 10
    assert_agrees(linear, inputs, weight, normal(11) if has_bias else None)


@pytest.mark.parametrize(("rows", "outputs"), [(0, 4), (129, 4), (1, 9000)])
def test_other_products_are_left_to_pytorch(rows, outputs):
    from specdec.kernels import gpu_linear_triton

    assert gpu_linear_triton.linear(normal(rows, 4), normal(outputs, 4), None) is NotImplemented


@each_dtype
@pytest.mark.parametrize("gated", [True, False])
@pytest.mark.parametrize("name", ["relu", "gelu", "gelu_new", "silu"])
def test_activations(name, gated, dtype):
    given = (
        2 * normal(2, 2058, dtype=dtype),
        ACTIVATIONS[name],
        gated,
        None if gated else torch.float32,
    )
    assert_agrees(activate, *given, tolerance=TOLERANCES[dtype])


@each_dtype
@pytest.mark.parametrize(("tokens", "width", "tables"), [(5, 6, 0), (70, 24, 2), (19, 80, 1)])
def test_the_encoders_attention(tokens, width, tables, dtype):
    qkv = normal(2 * tokens, 3, 3, width, dtype=dtype)
    relative = normal(tables, 9, 3, dtype=dtype).mT if tables else None
    mask = Mask(Ragged([tokens] * 2, DEVICE), integers([tokens - 3, tokens]), relative)
    given = qkv[:, 0], qkv[:, 1:], None, mask, 1, 0.3, None
    assert_agrees(attend, *given, tolerance=TOLERANCES[dtype])


@each_dtype
@pytest.mark.parametrize("tokens", [1, 19])
def test_cross_attention(tokens, dtype):
    queries, source = normal(3 * tokens, 2, 24, dtype=dtype), normal(3, 2, 2, 150, 24, dtype=dtype)
    mask = Mask(Ragged([tokens] * 3, DEVICE), integers([1, 131, 64]))
    given = queries, None, source[:, :, :, :140], mask, 0, 0.3, None
    assert_agrees(attend, *given, tolerance=TOLERANCES[dtype])


@each_dtype
@pytest.mark.parametrize(
    ("kind", "tokens"), [("chain", 1), ("chain", 21), ("tree", 19), ("beams", 3)]
)
def test_tree_attention_and_what_it_writes_to_the_cache(kind, tokens, dtype):
    ancestry = None
    if kind == "tree":
        ancestry = send(Trees.of(random_blocks([tokens, 7]), [tokens] * 2)).ancestry
    elif kind == "beams":  # new cells lie among old cells, and a path's cells do not rise
        paths = [[0, 5, 1], [0, 5, 1, 3], [0, 4]]
        ancestors = [[cell in path for cell in range(7)] for path in paths]
        fields = ancestors, [2, 3, 1], [1, 3, 4], [0, 2, 0, 3, 1, 1, 0]
        ancestry = Ancestry(*(integers([field] * 2) for field in fields))
    qkv, cache = normal(2 * tokens, 3, 3, 6, dtype=dtype), normal(2, 2, 3, 100, 6, dtype=dtype)
    relative = normal(1, 9, 3, dtype=dtype).mT
    mask = TreeMask(Ragged([tokens] * 2, DEVICE), integers([0, 67]), ancestry, relative)
    given = qkv[:, 0], qkv[:, 1:], cache, mask, 0, 1.0, None
    assert_agrees(attend, *given, written=[cache], tolerance=TOLERANCES[dtype])


def test_the_commit():
    store, paths = normal(2, 2, 2, 3, 20, 6), integers([[0, 2, 3, 3, 4], [0, 1, 4, 3, 4]])
    assert_agrees(close_gaps, store, integers([0, 11]), paths, written=[store], tolerance=0)


@pytest.mark.parametrize(("size", "count"), [(7, 7), (4097, 1), (9001, 5)])
@pytest.mark.parametrize("as_probabilities", [True, False])
def test_top_k(size, count, as_probabilities):
    scores = 3 * normal(3, size) - 20 * integers([[0], [1], [0]])
    scores[2, 0], scores[0, -1] = -math.inf, 15
    assert_agrees(top_k, scores, count, as_probabilities)


@pytest.mark.parametrize("rules", [RULES, LogitRules(0, (2,), 9, no_repeat_ngram_size=1)])
def test_the_logit_rules(rules):
    histories = [[0, *random.choices([1, 4, 6], k=length)] for length in (0, 1, 2, 3, 4, 8, 70, 7)]
    own = TensorRules(rules, DEVICE)
    inputs = send(own.inputs([(rules, history) for history in histories], width=71))
    scores = assert_agrees(TensorRules.scores, own, normal(len(histories), 4099), *inputs)
    assert scores.isinf().any(dim=1).all()


def test_a_rule_that_the_kernel_lacks_is_left_to_pytorch():
    from specdec.decoding import tensor_rules_triton

    @dataclass(frozen=True)
    class More(LogitRules):
        no_repeats: bool = False

    served = [
        tensor_rules_triton.serves(TensorRules(More(0, (), 9, no_repeats=on), DEVICE))
        for on in (False, True)
    ]
    assert served == [True, False]


@pytest.mark.parametrize(("size", "temperature"), [(1, 1.0), (16, 0.7)])
def test_acceptance(size, temperature):
    sizes = [size, size, 1, max(size - 5, 1)]
    trees, layout = send(Trees.of(random_blocks(sizes), [size] * 4)), Ragged([size] * 4, DEVICE)
    acceptable = normal(4, size) > integers([[-9], [-0.7], [0], [-0.7]])
    verdicts = Verdicts(acceptable, torch.randint(4099, (4, size)).to(DEVICE))
    stores, starts = (integers([[7] * 40] * 4), normal(4, 40, 5)), integers([0, 3, 9, 20])
    given = trees, verdicts, layout, normal(4 * size, 5), normal(4 * size, 4099), temperature
    _, summary = assert_agrees(accept, stores, starts, *given, Graphs(DEVICE), written=stores)
    assert summary[:, size].max() >= min(size, 4)


def test_a_draft_is_cut_and_filled_in():
    drafts = random_blocks([14] * 4, vocabulary=20)
    drafts[3].tokens[4] = 2
    columns = zip(*((b.tokens[1:], b.parents[1:], b.path_probs[1:]) for b in drafts), strict=True)
    trees = send(Trees.of(random_blocks([1, 1, 5, 1, 3]), [16] * 5))
    limits, thresholds = integers([15, 6, 0, 15]), integers([0.4, 0, 0, 0]).double()
    given = PaddedDraft(*map(integers, columns)), limits, thresholds, integers([2, 3])
    assert_agrees(fill, trees, *given, written=trees)
    assert (trees.path_probs > 0).sum(dim=1).tolist()[::2][1:] == [5, 3]
    assert (trees.path_probs[:2] > 0).sum(dim=1).tolist() != [1, 1]


@pytest.mark.parametrize("by_row", [True, False])
@pytest.mark.parametrize("most", [3, 31])
def test_a_tree_grows(by_row, most):
    graphs, histories = Graphs(DEVICE), torch.randint(8, (4, 70)).to(DEVICE)
    # Slot 2 is idle, and the last row soon meets its forced token.
    rows = [
        running_row([5], [0] * length, min(limit, most), threshold, RULES, slot)
        for slot, length, limit, threshold in [(0, 1, 31, 0), (1, 5, 9, 0.02), (3, 7, 20, 0)]
    ]
    tensors = RowTensors.of(rows, graphs, 4)
    tensors, nodes = graphs.send((tensors, bare_roots(tensors)))
    frontier = Frontier(
        Ragged([1] * 4, DEVICE), nodes.parents, nodes.path_probs[:, 0], None, None, histories
    )
    for depth in range(tensors.depth):
        count = 4 if by_row else sum(frontier.layout.sizes)
        probabilities, tokens = (3 * normal(count, 11)).softmax(dim=1).topk(5)
        probabilities[:, 3] = probabilities[:, 2]  # a tie
        given = probabilities, tokens, by_row, tensors, depth, graphs
        nodes, frontier = assert_agrees(grown, nodes, frontier, *given, tolerance=1e-12)
    assert nodes.parents[nodes.path_probs > 0].max() > 0


@downloads
@pytest.mark.skipif(DEVICE.type == "cuda", reason="a GPU compiles them in the other tests")
@pytest.mark.parametrize(
    ("architecture", "shared_memory", "precisions"),
    # Each pair takes a third of a minute. float32 needs the most memory, and 80 has the least.
    [(80, 163 << 10, ["float32", "float16"]), (90, 227 << 10, ["bfloat16"])],
)
def test_every_kernel_compiles_in_each_precision(architecture, shared_memory, precisions, tmp_path):
    tests = Path(__file__).parents[1]
    settings = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path / "cache")}
    command = [sys.executable, tests / "compiling.py", str(architecture), tmp_path, *precisions]
    done = subprocess.run(command, env=settings, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr

    sources = [path.read_text() for path in Path(specdec.__file__).parent.rglob("*_triton.py")]
    launched = sum(source.count("launch(") for source in sources)
    needs = json.loads(done.stdout)
    assert list(needs) == precisions
    for by_kernel in needs.values():
        assert len(by_kernel) == launched
        assert max(by_kernel.values()) <= shared_memory
