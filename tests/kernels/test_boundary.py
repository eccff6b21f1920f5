"""The boundary with the C code: typed buffers, the checks of their lengths, and the GIL."""

import gc
import sys
import threading
import weakref
from collections import defaultdict
from contextlib import contextmanager
from functools import partial

import pytest
import torch
from attached_tools import Untrained
from emulated import signatures
from fairseq_tools import CAPTIONS, DRAFTER, VERIFIER

import specdec
from specdec.kernels.bindings import C, array_of, buffer, call, ffi, find_library, stored, struct
from specdec.kernels.linear import native_float32
from specdec.model import backend

pytestmark = pytest.mark.skipif(not find_library(), reason="needs the C code")

# The length of each of these sets a size, so a shorter one is a valid but different input.
SETS_A_SIZE = (
    "Stack.layers",
    "Request.history",
    "Block.tokens",
    "CopyModel.skips",
    "CopySource.tokens",
    *(f"Rules.{name}" for name in ("eos", "suppress", "begin_suppress", "forced_prefix")),
    "Rules.penalized",
    "RequestList",
    "SequenceList",
    "SearchList",
    "Search.guesses",
    "add_draft.Tokens",
    "score_tokens.Tokens",
    "read_source.Tokens",
)


def slot_of(entry_point, arguments):
    """A slot of the cache that the call uses."""
    for kind, argument in zip(ffi.typeof(entry_point).args, arguments, strict=True):
        if kind.cname in ("RequestList", "SequenceList", "SearchList"):
            return argument.data[0].slot
    return next((each for each in arguments if isinstance(each, int)), None)


def buffers_in(value, name, slot=None, unused=()):
    """Yields (name, buffer) for every buffer that can be reached from a C value."""
    kind = ffi.typeof(value) if isinstance(value, ffi.CData) else None
    if kind and kind.kind == "pointer" and value:
        yield from buffers_in(value[0], name, slot, unused)
    elif kind and kind.kind == "struct":
        fields = [field for field, _ in kind.fields]
        if fields[1] not in ("length", "bytes"):
            for field in fields:
                owner = kind.cname.removeprefix("struct ")
                yield from buffers_in(getattr(value, field), f"{owner}.{field}", slot, unused)
        elif name.startswith("Cache."):  # a call checks only the slots that it uses
            if slot is not None and slot < value.length and name not in unused:
                yield from buffers_in(value.data[slot], name)
        elif getattr(value, fields[1]):
            yield name, value
            if kind.cname.endswith("List"):
                yield from buffers_in(value.data[value.length - 1], name)
            if kind.cname == "FloatBufferList":  # a chain's last token has no distribution
                yield from buffers_in(value.data[0], f"{name}[0]")


@contextmanager
def changed(value, field, to):
    before = getattr(value, field)
    setattr(value, field, to)
    yield
    setattr(value, field, before)


class Watched:
    """A library that shows each checked call to `watch(name, entry_point, arguments)` first."""

    def __init__(self, watch):
        library = find_library()
        for name, signature in signatures().items():
            entry_point = getattr(library, name)
            if signature.result.cname == "Outcome":
                entry_point = partial(self._call, watch, name, entry_point)
            setattr(self, name, entry_point)

    @staticmethod
    def _call(watch, name, entry_point, *arguments):
        kinds = ffi.typeof(entry_point).args
        converted = [
            ffi.new(ffi.getctype(kind, "*"), value)[0]
            for kind, value in zip(kinds, arguments, strict=True)
        ]
        watch(name, entry_point, converted)
        return entry_point(*arguments)


@pytest.fixture(scope="module")
def attached(tmp_path_factory):
    return Untrained(VERIFIER, texts=CAPTIONS).save(tmp_path_factory.mktemp("attached"))


@pytest.fixture
def watch_calls(monkeypatch, attached, tiny):
    """Decodes in every way that has C code, and shows the calls to a function."""

    def run(watch):
        library = Watched(watch)
        monkeypatch.setattr(backend, "find_library", lambda: library)
        options = {"max_new_tokens": 6, "block_size": 3}
        for drafter in ("self", attached, DRAFTER):
            specdec.load(VERIFIER, drafter=drafter, device="cpu").generate(CAPTIONS[:2], **options)
        lenient = {"sample": True, "seed": 1, "lenience": 0.5}
        specdec.load(VERIFIER, drafter="self", device="cpu").generate(["A dog."], **lenient)
        # This model has a position bias, and in int8 its embeddings have scales.
        generator = specdec.load(tiny("t5"), drafter="copy", dtype="int8", device="cpu")
        generator.generate(CAPTIONS[:2], beam=2, **options)
        generator.rescore(CAPTIONS[:1], CAPTIONS[1:2])
        # A smaller model states the distributions that it draws from.
        generator = generator.with_drafter(tiny("t5", seed=1))
        generator.generate(CAPTIONS[:2], sample=True, seed=1, **options)

    return run


def test_every_buffer_that_is_one_short_is_refused(watch_calls):
    refused = defaultdict(set)

    def shorten_each(entry_name, entry_point, arguments):
        slot = slot_of(entry_point, arguments)
        unused = ["Cache.target"] if entry_name in ("encode", "read_source") else []
        for kind, argument in zip(ffi.typeof(entry_point).args, arguments, strict=True):
            for name, found in buffers_in(argument, f"{entry_name}.{kind.cname}", slot, unused):
                # Only a pass needs room for new candidates, and a list keeps that room.
                is_spare = name == "Search.candidates" and entry_name != "advance_searches"
                if name.endswith(SETS_A_SIZE) or is_spare:
                    continue
                size = ffi.typeof(found).fields[1][0]
                with changed(found, size, getattr(found, size) - 1):
                    assert entry_point(*arguments).status == C.REFUSED, (entry_name, name)
                refused[entry_name].add(name)

    watch_calls(shorten_each)
    checked = {name for name, each in signatures().items() if each.result.cname == "Outcome"}
    assert refused.keys() == checked
    assert set().union(*refused.values()) >= {
        *("Matrix.packed", "Norm.bias", "Stack.bias", "Store.keys_values", "Accepted.rows"),
        *("Embedding.row_scales", "Embedding.positions", "Block.parents", "Drafts.nodes"),
        *("CopySource.alignment", "Attached.bigrams", "Anchors.states", "Anchors.memory"),
        *("Block.distributions", "Block.distributions[0]", "Chain.distributions", "Screen.signs"),
    }


def test_an_index_outside_its_table_is_refused(watch_calls):
    tried = set()

    def spoil_each(name, entry_point, arguments):
        def assert_refused(what):
            assert entry_point(*arguments).status == C.REFUSED, (name, what)
            tried.add((name, what))

        for kind, argument in zip(ffi.typeof(entry_point).args, arguments, strict=True):
            if kind.cname == "SearchList":
                search = argument.data[0]
                beam = search.beams.data[0]
                node = search.nodes.data[beam.node]
                spoiled = [(search, "slot"), (search, "beam_count"), (beam, "node")]
                for owner, field in spoiled + [(node, f) for f in ("token", "parent", "cell")]:
                    with changed(owner, field, 10**6):
                        assert_refused(field)
            if kind.cname != "RequestList":
                continue
            request = argument.data[0]
            with changed(request.history, "length", 0):
                assert_refused("no history")
            if name in ("verify", "draft_self", "draft_attached"):
                for field, value in [("slot", -1), ("slot", 99), ("source_length", 10**5)]:
                    with changed(request, field, value):
                        assert_refused(field)
                with changed(request.rules, "forced_first", 10**6):
                    assert_refused("token")
            if name.startswith("draft"):
                with changed(request, "draft_limit", 99):
                    assert_refused("draft_limit")

    watch_calls(spoil_each)
    assert len(tried) == 5 + 3 * 3 + 4 + 6


def test_a_refusal_names_its_check_and_writes_nothing():
    layer = native_float32(find_library(), torch.ones(64, 8), None)
    matrix, outputs = struct("Matrix", **layer.matrix), torch.zeros(127)
    with pytest.raises(ValueError, match=r"requires outputs\.length >= rows"):
        call(layer.library.linear, matrix, buffer(torch.ones(2, 8)), 2, buffer(outputs))
    assert not outputs.any()


@pytest.mark.parametrize("lend", [buffer, stored])
@pytest.mark.parametrize(
    "tensor",
    [torch.ones(4, 4).T, torch.ones(4, dtype=torch.bfloat16), torch.ones(4, device="meta")],
    ids=["strided", "bfloat16", "another device"],
)
def test_a_tensor_that_the_c_code_cannot_read_is_refused(lend, tensor):
    with pytest.raises(ValueError, match="cannot read"):
        lend(tensor)


def test_a_buffer_of_another_type_is_refused():
    with pytest.raises(TypeError, match=r"float \*"):
        struct("Norm", weight=buffer(torch.ones(4, dtype=torch.float64)))


def test_a_struct_keeps_alive_what_it_points_to():
    tensor = torch.ones(4)
    layers = array_of("Layer", [{"feed_forward": {"norm": {"weight": buffer(tensor)}}}])
    stack, alive = struct("Stack", layers=layers), weakref.ref(tensor)
    del tensor, layers
    gc.collect()
    assert alive() is not None
    assert stack.layers.data[0].feed_forward.norm.weight.data[3] == 1
    del stack
    assert alive() is None


def test_other_threads_run_during_a_call():
    layer = native_float32(find_library(), torch.ones(512, 512), None)
    tensors = buffer(torch.ones(512, 512)), 512, buffer(torch.empty(512, 512))
    matrix, may_run, ran = struct("Matrix", **layer.matrix), threading.Event(), []
    other = threading.Thread(target=lambda: ran.append(may_run.wait()))
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)  # so that this thread is never made to give up the GIL
    try:
        other.start()
        may_run.set()
        for _ in range(1000):
            if not ran:
                call(layer.library.linear, matrix, *tensors)
        assert ran
    finally:
        sys.setswitchinterval(interval)
        other.join()
