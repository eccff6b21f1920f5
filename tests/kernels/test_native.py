"""The C code against PyTorch, in each build that this CPU runs."""

import platform
import re
import sys
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import _cffi_backend
import pytest
import torch
from attached_tools import Untrained
from emulated import ARM_COMPILER, BASELINE, ArmLibrary, compiled, need
from fairseq_tools import BIDIRECTIONAL, CAPTIONS, DRAFTER, VERIFIER
from reference import assert_greedy
from tiny import ARTICLE, SENTENCES

import specdec
from specdec.decoding.drafting import Row, Workspace
from specdec.decoding.members import BatchDrafter
from specdec.drafters import self_drafter
from specdec.io.reading import Input
from specdec.kernels import bindings
from specdec.kernels import linear as kernels
from specdec.kernels.linear import Int8Linear
from specdec.model import backend
from specdec.model.blocks import Block
from specdec.model.recording import Graphs
from specdec.model.runners import NativeRunner
from specdec.options import Options
from specdec.preprocess import Preprocessor

# The CPU flags that each build needs.
BUILDS = {
    "avx2": {"avx2", "fma", "f16c"},
    "avx_vnni": {"avx2", "avx_vnni"},
    "avx512": {"avx512f", "avx512bw", "avx512dq", "avx512vl"},
    "avx512_vnni": {"avx512f", "avx512bw", "avx512dq", "avx512vl", "avx512_vnni"},
    "amx": {"avx512_vnni", "amx_tile", "amx_int8"},
    "neon": {"asimddp"},
}
_NATIVE = [*BUILDS, "without_openmp"]
# Emulation is too slow for all but the smallest tests.
also_emulated = pytest.mark.parametrize("build", [*_NATIVE, "emulated_arm"], indirect=True)


def is_native(stack):
    return isinstance(stack.runner, NativeRunner)


@pytest.fixture(scope="module")
def without_openmp(tmp_path_factory):
    """As macOS builds it."""
    need("clang")
    return bindings.open_build(compiled(tmp_path_factory.mktemp("clang"), BASELINE, "clang"))


@pytest.fixture(scope="module")
def emulated_arm(tmp_path_factory):
    need(ARM_COMPILER, "qemu-aarch64")
    library = ArmLibrary(compiled(tmp_path_factory.mktemp("arm"), "neon", ARM_COMPILER, "-fopenmp"))
    with library.process:
        yield library


@pytest.fixture(params=_NATIVE)
def build(request, monkeypatch):
    """Each build in turn. Installation succeeds even if one fails to compile, so check here."""
    if request.param not in BUILDS:
        opened = request.getfixturevalue(request.param)
    elif BUILDS[request.param] <= cpu_flags():
        opened = bindings.open_build(bindings.build_path(request.param))
    else:
        pytest.skip(f"needs a CPU with {request.param}")
    assert opened.runs_here()
    monkeypatch.setattr(backend, "find_library", lambda: opened)
    return opened


def cpu_flags():
    if sys.platform == "linux":
        return set(Path("/proc/cpuinfo").read_text().split())
    return BUILDS["neon"] if (sys.platform, platform.machine()) == ("darwin", "arm64") else set()


@pytest.mark.skipif((sys.platform, platform.machine()) != ("linux", "x86_64"), reason="x86 Linux")
@pytest.mark.parametrize("name", [name for name in BUILDS if name != "neon"])
def test_each_build_compiles_and_knows_whether_it_runs(name):
    opened = bindings.open_build(bindings.build_path(name))
    assert opened.runs_here() == (BUILDS[name] <= cpu_flags())


@pytest.mark.parametrize(
    ("system", "capability", "content", "cause"),
    [
        ("linux", "AVX2", None, "not compiled: install a C compiler"),
        ("linux", "AVX2", b"no library", "do not load .*avx2"),
        # A library that lacks the header's entry points, as an outdated build does.
        ("linux", "AVX2", Path(_cffi_backend.__file__), "do not load .*symbol"),
        ("linux", "DEFAULT", None, "neither AVX2 nor"),
        ("win32", "AVX2", None, "none for Windows"),
    ],
)
def test_the_slow_path_is_named_once_with_its_cause(
    system, capability, content, cause, tmp_path, monkeypatch, caplog
):
    if content:
        (tmp_path / "avx2").write_bytes(
            content.read_bytes() if isinstance(content, Path) else content
        )
    monkeypatch.setattr(bindings, "build_path", tmp_path.joinpath)
    monkeypatch.setattr(bindings, "sys", SimpleNamespace(platform=system))
    monkeypatch.setattr(platform, "machine", lambda: "x86_64")
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: capability)
    monkeypatch.setattr(backend, "find_library", cache(bindings.find_library.__wrapped__))
    for _ in range(2):
        assert specdec.load(VERIFIER, drafter="none", device="cpu").generate(CAPTIONS[:1])[0].text
    [message] = caplog.messages
    assert re.search(f"slower path .*{cause}", message)


@pytest.fixture
def both_backends(build, monkeypatch):
    """Loads a model twice: with the C kernels, and with PyTorch alone."""

    def loaded(model, **settings):
        native = specdec.load(model, device="cpu", **settings)
        with monkeypatch.context() as without:
            without.setenv("SPECDEC_NATIVE", "0")
            plain = specdec.load(model, device="cpu", **settings)
        assert is_native(native._engine.model.decoder)
        assert not is_native(plain._engine.model.decoder)
        return native, plain

    return loaded


@pytest.mark.parametrize("rows", [1, 5, 13, 130])
@pytest.mark.parametrize("shape", [(1, 1), (33, 7), (50, 70), (9, 48), (64, 256)])
@also_emulated
def test_gemm_matches_pytorch(shape, rows, build):
    torch.manual_seed(0)
    weight, bias, inputs = torch.randn(shape), torch.randn(shape[0]), torch.randn(rows, shape[1])
    close = {"atol": 1e-4, "rtol": 1e-4}
    for stored in (weight, weight.half().float()):
        outputs = kernels.native_float32(build, stored, bias)(inputs)
        torch.testing.assert_close(outputs, inputs @ stored.T + bias, **close)
    inputs = (inputs * 64).round()  # so that a rotation's sums are exact in any order
    in_int8 = kernels.native_int8(build, weight, bias)(inputs)
    torch.testing.assert_close(in_int8, Int8Linear(weight, bias)(inputs), atol=1e-2, rtol=1e-4)


@pytest.mark.parametrize("width", [384, 768, 2816])
def test_in_int8_an_outlier_does_not_drown_the_other_inputs(width, build):
    torch.manual_seed(0)
    weight, inputs = torch.randn(64, width), torch.randn(8, width)
    # Without a rotation, every other input would be rounded to 0.
    inputs[:, 5], weight[:, 5] = 1000, 0
    exact = inputs @ weight.T
    for layer in (kernels.native_int8(build, weight, None), Int8Linear(weight, None)):
        assert (layer(inputs) - exact).norm() < 0.5 * exact.norm()


@pytest.mark.parametrize("shape", [(33, 64), (96, 768), (40, 3072), (32, 100)])
def test_an_int8_row_has_the_same_bits_among_any_number_of_others(shape, build):
    """AMX takes over from VNNI at a few rows, and takes tiles in pairs and blocks."""
    torch.manual_seed(0)
    layer = kernels.native_int8(build, torch.randn(shape), torch.randn(shape[0]))
    inputs = torch.randn(300, shape[1])
    alone = torch.cat([layer(row) for row in inputs.split(1)])
    for rows in (*range(2, 40), 97, 109, 300):
        assert torch.equal(layer(inputs[:rows]), alone[:rows])


@pytest.mark.parametrize("rows", [1, 5, 13])
@pytest.mark.parametrize("shape", [(1, 1), (33, 7), (50, 70), (64, 256)])
@also_emulated
def test_the_4_bit_gemm_rounds_each_block_to_its_nearest_levels(shape, rows, build):
    torch.manual_seed(0)
    weight, bias, inputs = torch.randn(shape), torch.randn(shape[0]), torch.randn(rows, shape[1])
    blocks = map(kernels.quantized, inputs.split(32, dim=1))
    in_8_bits = torch.cat([levels * scales[:, None] for levels, scales in blocks], dim=1)
    for stored in (weight, weight.half().float()):
        layer = kernels.native_float32(build, stored, bias).rounded()
        rounded = (layer(torch.eye(shape[1])) - bias).T
        for before, after in zip(stored.split(32, dim=1), rounded.split(32, dim=1), strict=True):
            low, high = before.aminmax(dim=1, keepdim=True)
            # Half a level, and the rounding of the minimum and the scale to bfloat16.
            assert ((after - before).abs() <= (high - low) / 30 + low.abs() / 128 + 1e-5).all()
        torch.testing.assert_close(layer(inputs), in_8_bits @ rounded.T + bias, atol=1e-3, rtol=0)


@pytest.mark.parametrize("shape", [(33, 7), (50, 48), (40, 384)])
@also_emulated
def test_int8_weights_are_rotated_back_before_they_are_rounded_to_4_bits(shape, build):
    torch.manual_seed(0)
    weight = torch.randn(shape)
    rounded = kernels.native_int8(build, weight, None).rounded()(torch.eye(shape[1])).T
    assert (rounded - weight).norm() < 0.1 * weight.norm()


@pytest.mark.parametrize(("dtype", "width"), [("float32", 72), ("int8", 160)])
@also_emulated
def test_the_self_drafters_shortlist_finds_the_best_token(dtype, width, build, tiny, monkeypatch):
    """The vocabulary has 188 groups, and its last panel is not full."""
    model = tiny("t5-gated", vocab_size=6001, d_model=width, num_layers=1)
    plain = specdec.load(model, drafter="none", dtype=dtype, device="cpu")
    # With exact layers, only the shortlist can make a draft wrong.
    monkeypatch.setattr(kernels.NativeLinear, "rounded", lambda layer: layer)

    def accepted(groups):
        monkeypatch.setattr(self_drafter, "_FEWEST_GROUPS", groups)
        options = {"min_new_tokens": 20, "max_new_tokens": 20, "no_repeat_ngram_size": 1}
        results = plain.with_drafter("self").generate(SENTENCES[:2], block_size=4, **options)
        return sum(len(result.token_ids) - result.passes for result in results)

    assert accepted(188) == 32
    assert accepted(32) >= 24  # by chance, it would be about 5


@also_emulated
def test_the_4_bit_gemm_holds_the_largest_sums(build):
    weight, inputs = torch.full([1, 64], 15.0), torch.full([1, 64], -127.0)
    weight[0, 0] = weight[0, 32] = 0
    assert kernels.native_float32(build, weight, None).rounded()(inputs).item() == -62 * 15 * 127


@pytest.mark.parametrize("name", ["bart", "t5", "umt5", "marian", "m2m100"])
@also_emulated
def test_both_backends_match_greedy_decoding(name, build, both_backends, tiny, reference):
    texts = [*SENTENCES[:3], ARTICLE[:500]]
    expected = [reference(name).greedy(text, max_new_tokens=12) for text in texts]
    for generator in both_backends(tiny(name)):
        limit = reference(name).source_limit
        results = generator.generate(
            texts, max_new_tokens=12, block_size=7, batch_size=3, max_source_tokens=limit
        )
        for result, each in zip(results, expected, strict=True):
            assert_greedy(result, each)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16", "int8"])
def test_no_score_depends_on_its_block_or_batch(dtype, build, tiny):
    plain, drafted = (
        specdec.load(tiny("t5"), drafter=drafter, dtype=dtype, device="cpu")
        for drafter in ("none", tiny("t5"))
    )
    if not is_native(plain._engine.model.encoder):
        pytest.skip("this CPU's encoder computes in bfloat16")
    alone = plain.generate(SENTENCES, batch_size=1, max_new_tokens=12)
    assert drafted.generate(SENTENCES, batch_size=7, block_size=5, max_new_tokens=12) == alone


@also_emulated
def test_both_backends_draw_the_same_samples(build, both_backends, tiny):
    options = {"sample": True, "seed": 1, "temperature": 0.8, "top_k": 200, "top_p": 0.9}
    options |= {"lenience": 0.5, "block_size": 2, "max_new_tokens": 10}
    native, plain = (
        [result.token_ids for result in generator.generate(SENTENCES[:3], **options)]
        for generator in both_backends(tiny("t5"), drafter=tiny("t5", seed=1))
    )
    assert native == plain


@pytest.mark.parametrize("head_width", [2, 7, 40, 64])
def test_attention_over_long_sources_adds_little_to_int8s_error(head_width, both_backends, tiny):
    """From 128 tokens on, x86 multiplies in 16 bits."""
    model = tiny("t5", num_layers=1, d_kv=head_width)
    generators = *both_backends(model, dtype="int8"), specdec.load(model, device="cpu")
    sources = [[4 + (7 * i) % 90 for i in range(length)] for length in (127, 128, 129, 333)]
    with torch.inference_mode():
        native, plain, exact = (each._engine.model.encode(sources) for each in generators)
        alone = generators[0]._engine.model.encode(sources[-1:])
    assert torch.equal(alone, native[-333:])
    for part in torch.arange(len(native)).split(list(map(len, sources))):
        assert (native - plain)[part].norm() < 0.5 * (plain - exact)[part].norm()


def test_int8_is_close_to_float32_on_both_backends(both_backends):
    full = specdec.load(VERIFIER, device="cpu").generate(CAPTIONS)
    for generator in both_backends(VERIFIER, dtype="int8", drafter=DRAFTER):
        pairs = list(zip(generator.generate(CAPTIONS), full, strict=True))
        assert sum(ours.text == exact.text for ours, exact in pairs) >= 10
        assert 0 < max(abs(ours.log_probs[0] - exact.log_probs[0]) for ours, exact in pairs) < 0.1


@pytest.mark.parametrize("kind", ["attached", "independent"])
def test_both_backends_make_the_same_drafts(kind, both_backends, tmp_path, monkeypatch):
    drafter = BIDIRECTIONAL
    if kind == "attached":
        drafter = Untrained(VERIFIER, texts=CAPTIONS).save(tmp_path)
        monkeypatch.setattr(backend.Backend, "drafting_precision", torch.float32)
    drafts, trimmed = [], BatchDrafter._trimmed
    monkeypatch.setattr(BatchDrafter, "_trimmed", lambda *a: drafts[-1].append(a[1]) or trimmed(*a))
    for generator in both_backends(VERIFIER, drafter=drafter):
        drafts.append([])
        generator.generate(CAPTIONS[:3], block_size=4, batch_size=2)
    assert drafts[0]
    for native, plain in zip(*drafts, strict=True):
        assert native.tokens == plain.tokens
        assert native.path_probs == pytest.approx(plain.path_probs, abs=1e-3)


def test_the_attached_drafter_guesses_as_well_in_int8(both_backends):
    task = {"prefix": "translate English to German: ", "block_size": 11}
    generators = both_backends("google-t5/t5-small", drafter="t5-small.en-de")
    rounded, full = (sum(x.passes for x in each.generate(CAPTIONS, **task)) for each in generators)
    assert rounded == pytest.approx(full, rel=0.05)


# Unigrams ban EOS, the start token. The causal drafter is so sure of EOS that rounding would
# decide the other tokens' shares.
@pytest.mark.parametrize(
    ("drafter", "ngram_size"), [(BIDIRECTIONAL, 1), (DRAFTER, 2)], ids=["bidirectional", "causal"]
)
def test_both_backends_grow_the_same_independent_trees(drafter, ngram_size, both_backends):
    rules = {"min_new_tokens": 3, "no_repeat_ngram_size": ngram_size}
    drafts = []
    for generator in both_backends(VERIFIER, drafter=drafter):
        preprocessor = Preprocessor(generator.checkpoint, Options(**rules))
        requests = [preprocessor.request(Input("", text)) for text in CAPTIONS]
        outputs = generator.generate(CAPTIONS, **rules)
        rows = [
            Row(r, slot, r.tokens + out.token_ids[:-1][:slot], [], 0, 15 - slot, 0.003 * slot)
            for slot, (r, out) in enumerate(zip(requests, outputs, strict=True))
        ]
        workspace = Workspace(None, Graphs(torch.device("cpu"), records=False))
        with torch.inference_mode():
            drafts.append(BatchDrafter(generator._engine._members, workspace).draft(rows))
    for native, plain in zip(*drafts, strict=True):
        assert (native.tokens, native.parents) == (plain.tokens, plain.parents)
        assert native.path_probs == pytest.approx(plain.path_probs, abs=1e-3)
    assert any(len(set(block.parents)) < len(block.parents) for block in drafts[0])


def test_an_encoder_in_bfloat16_feeds_the_c_decoder(build, tiny, monkeypatch):
    monkeypatch.setattr(backend, "is_faster_in_bfloat16", lambda: True)
    mixed, full = (specdec.load(tiny("t5"), dtype=d, device="cpu") for d in ("bfloat16", "float32"))
    model = mixed._engine.model
    assert (model.encoder.dtype, is_native(model.decoder)) == (torch.bfloat16, True)
    results = (each.generate(SENTENCES, max_new_tokens=1) for each in (mixed, full))
    assert all(abs(a.log_probs[0] - b.log_probs[0]) < 0.5 for a, b in zip(*results, strict=True))


@pytest.mark.parametrize(
    ("name", "amx", "expected"),
    [("AMD", False, True), ("Intel", False, False), ("Intel", True, True)],
)
def test_which_cpus_encode_in_bfloat16(name, amx, expected, monkeypatch):
    monkeypatch.setattr(kernels, "has_bfloat16_arithmetic", lambda: True)
    monkeypatch.setattr(kernels, "cpu_name", lambda: name)
    monkeypatch.setattr(torch.cpu, "_is_amx_tile_supported", lambda: amx)
    assert kernels.is_faster_in_bfloat16.__wrapped__() == expected


def test_int8_is_for_cpus(tiny):
    with pytest.raises(specdec.SpecDecError, match="int8 is for CPUs"):
        specdec.load(tiny("bart"), dtype="int8", device="cuda")


def test_the_number_of_threads_changes_no_score(build, tiny):
    generator, before = specdec.load(tiny("bart"), device="cpu"), torch.get_num_threads()
    model, source = generator._engine.model, list(range(4, 40))

    def logits(threads):
        torch.set_num_threads(threads)
        model.start(cache := model.new_cache(), [0], [source])
        return model.logits(model.decode(cache, [Block.chain(0, source[:7])]))

    try:
        with torch.inference_mode():
            alone = logits(1)
            assert all(torch.equal(logits(threads), alone) for threads in (2, 3, 5) * 3)
    finally:
        torch.set_num_threads(before)


@pytest.mark.parametrize("density", [0, 0.03, 1])
@pytest.mark.parametrize("shape", [(133, 7, 5), (300, 1101, 1), (130, 200, 27), (128, 2048, 110)])
@also_emulated
def test_skipping_zeros_changes_no_bit(shape, density, build):
    outputs, width, rows = shape
    torch.manual_seed(0)
    weight, bias = torch.randn(outputs, width), torch.randn(outputs)
    inputs = torch.randn(rows, width) * (torch.rand(rows, width) < density)
    for stored in (weight, weight.half().float()):
        dense, sparse = (kernels.native_float32(build, stored, bias, relu) for relu in (0, 1))
        assert torch.equal(sparse(inputs), dense(inputs))
    layer = kernels.native_int8(build, weight, bias, follows_relu=True)
    expected = Int8Linear(weight, bias, follows_relu=True)(inputs)
    torch.testing.assert_close(layer(inputs), expected, atol=1e-4, rtol=1e-4)
    # Among full rows, the first row takes the dense microkernel.
    crowded = torch.cat([inputs[:1], torch.ones(3, width)])
    assert torch.equal(layer(crowded)[0], layer(inputs)[0])


@pytest.mark.parametrize("kernel", [kernels.native_float32, kernels.native_int8])
def test_after_a_relu_zeros_are_skipped_and_nans_are_not(kernel, build):
    weight, inputs = torch.ones(128, 64), torch.zeros(2, 64)
    inputs[0, 0], inputs[1, 1] = 127, torch.nan
    if kernel is kernels.native_float32:
        weight[:, 5] = torch.inf  # times zero, it would give NaN
    outputs = kernel(build, weight, None, follows_relu=True)(inputs)
    assert outputs[0].tolist() == pytest.approx([127] * 128)
    assert outputs[1].isnan().all()
