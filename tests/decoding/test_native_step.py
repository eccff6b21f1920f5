"""The round in C against the PyTorch step, and the drafters in C against those in Python."""

import math
import os
import subprocess
import sys
from dataclasses import replace
from functools import cache

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scripted import running_row
from tiny import POSITIONS

import specdec
from specdec.decoding.acceptance import Relaxed, Sampling, Strict
from specdec.decoding.drafting import Description, Proposer, Row
from specdec.decoding.logit_rules import LogitRules
from specdec.decoding.members import Members
from specdec.decoding.native import NativeStep
from specdec.decoding.request import Request, Settings
from specdec.decoding.sampler import Sampler, SamplingSettings, draw
from specdec.decoding.step import Plan
from specdec.decoding.torch_step import TorchStep
from specdec.drafters.copy import CopyDrafter, NativeCopyDrafter, source_origin
from specdec.kernels.bindings import find_library
from specdec.model.blocks import on_host
from specdec.model.recording import Graphs
from specdec.options import BeamSettings

pytestmark = pytest.mark.skipif(not find_library(), reason="needs the C code")

# Few, so that bans, repeats and guesses often meet. The last is in another chunk of the logits.
FEW = [2, 10, 11, 12, 300]
tokens = st.sampled_from(FEW)
lists = st.lists(tokens, max_size=2).map(tuple)
any_rules = st.builds(
    LogitRules,
    start_token=st.just(0),
    eos_tokens=st.sampled_from([(), (2,), (2, 300)]),
    max_new_tokens=st.integers(1, 14),
    min_new_tokens=st.integers(0, 9),
    forced_first_token=st.none() | tokens,
    forced_last_token=st.none() | tokens,
    no_repeat_ngram_size=st.integers(0, 3),
    repetition_penalty=st.sampled_from([1.0, 0.5, 1.7]),
    bad_words_ids=st.lists(st.lists(tokens, min_size=1, max_size=3).map(tuple), max_size=2).map(
        tuple
    ),
    suppress_tokens=lists,
    begin_suppress_tokens=lists,
    forced_prefix=st.lists(tokens, max_size=3).map(tuple),
    # A bonus for the few, so that the verifier chooses among them too.
    penalties=st.sampled_from([(), tuple((token, -20.0) for token in FEW)]),
)
any_sampling = st.builds(
    SamplingSettings,
    seed=st.integers(0, 10**6),
    temperature=st.sampled_from([1.0, 0.05, 0.6, 9.0, 1e-99, 1e99]),
    top_k=st.sampled_from([None, 1, 3, 300, 10**30]),
    top_p=st.sampled_from([1.0, 1e-9, 0.47, 0.93]),
)
reporting = {"keeps_states": st.just(True), "log_prob_temperature": st.sampled_from([1.0, 0.7])}
any_settings = st.builds(
    Settings, st.sampled_from([Strict(), Relaxed(3, 2.0), Relaxed(99, 50.0)]), **reporting
) | st.builds(Settings, st.sampled_from([Sampling(), Sampling(0.3)]), any_sampling, **reporting)
VOCABULARY = 400


def stated_distribution(position):
    """Mostly on the few tokens. Some have negative entries, and some are no distribution at all."""
    weights = torch.rand(VOCABULARY, generator=torch.Generator().manual_seed(position)) - 0.2
    weights[FEW] += 100
    return weights.double() * [1, 1, 1e-3, 0, 1, math.nan, math.inf][position % 7]


class Trees(Proposer):
    def __init__(self, guesses):
        self.guesses = guesses

    def draft(self, rows):
        blocks = [row.empty_block() for row in rows]
        for row, block in zip(rows, blocks, strict=True):
            for token, parent in self.guesses[len(row.tokens) % 3 :]:
                block.add(token, parent % len(block.tokens), 1.0)
            if row.request.sampler and self.guesses:
                for index in range(len(row.tokens) % 2, len(block.tokens), 2):
                    block.distributions[index] = stated_distribution(len(row.tokens) + index)
        return blocks


@pytest.fixture(scope="module")
def model(tiny):
    @cache
    def loaded(name, in_c):
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("SPECDEC_NATIVE", str(int(in_c)))
            return specdec.load(
                tiny(name, vocab_size=VOCABULARY), drafter="none", device="cpu"
            )._engine.model

    return loaded


@torch.inference_mode()
def decoded(step_type, model, requests, guesses):
    members = Members(model, [Description("trees", lambda _: lambda _: Trees(guesses))])
    step = step_type(members, Graphs(model.device, records=False))
    requests = [replace(request) for request in requests]
    for slot, request in enumerate(requests):
        request.slot = slot
    encoded = model.start(step.cache, range(len(requests)), [r.source for r in requests])
    for request, states in zip(requests, encoded, strict=True):
        request.encoder_states = states
    while running := [Row.of(request) for request in requests if not request.is_finished]:
        for row in running:
            row.limit = row.request.rules.max_new_tokens - len(row.tokens)
        step.run(Plan(running, plain_passes=1 if guesses else 5))
    return requests


@pytest.mark.parametrize("name", ["bart", "t5"])
@settings(max_examples=120)
@given(
    each=st.lists(st.tuples(any_rules, any_settings), min_size=1, max_size=3),
    guesses=st.lists(st.tuples(tokens, st.integers(-1, 9)), max_size=14),
)
def test_it_agrees_with_the_pytorch_step(name, model, each, guesses):
    requests = [
        Request([5 + index, 6, 7, 2][index:], rules, own) for index, (rules, own) in enumerate(each)
    ]
    together = decoded(NativeStep, model(name, True), requests, guesses)
    for native, request in zip(together, requests, strict=True):
        [in_pytorch] = decoded(TorchStep, model(name, False), [request], guesses)
        [ours], [expected] = native.outputs, in_pytorch.outputs
        assert (ours.tokens, ours.finish_reason) == (expected.tokens, expected.finish_reason)
        assert native.accepted_lengths == in_pytorch.accepted_lengths
        assert ours.log_probs == pytest.approx(expected.log_probs, abs=1e-3)
        assert ours.states.allclose(expected.states, atol=1e-3)


@pytest.mark.parametrize("key", [0, 2**32, 2**96 - 1, 2**127 + 5])
def test_its_random_streams_are_numpys(key, model):
    """The distribution is flat, so the random numbers alone choose each token."""
    sampling = SamplingSettings(seed=0, temperature=1e30)
    request = Request([5, 2], LogitRules(0, (), 150), Settings(Sampling(), sampling))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(SamplingSettings, "sampler", lambda *_: Sampler(sampling, key))
        [native] = decoded(NativeStep, model("t5", True), [request], [])
    numbers = [native.sampler.verifying_numbers(place, VOCABULARY)[1:] for place in range(1, 151)]
    assert native.tokens[1:] == draw(torch.ones(150, VOCABULARY), on_host(numbers, "f")).tolist()


@given(
    source=st.lists(tokens, min_size=1, max_size=40),
    output=st.lists(tokens, max_size=25),
    rules=any_rules,
    limit=st.integers(1, 12),
    threshold=st.sampled_from([1e-4, 0.05]),
)
def test_both_copy_drafters_make_the_same_drafts(source, output, rules, limit, threshold):
    origin = source_origin(None)
    drafters = CopyDrafter(origin), NativeCopyDrafter(find_library(), origin)
    for length in sorted({0, len(output) // 4, len(output)}):
        row = running_row(source, [0, *output[:length]], limit, threshold, rules)
        for drafter in () if length else drafters:
            drafter.start([row])
        [expected], [native] = (drafter.draft([row]) for drafter in drafters)
        assert (native.tokens, native.parents) == (expected.tokens, expected.parents)
        assert all(map(math.isclose, native.path_probs, expected.path_probs))


@pytest.mark.parametrize("beams", [None, BeamSettings(2)])
@pytest.mark.parametrize(
    ("source", "changes", "cause"),
    [
        ([5, 10**6], {}, "token id 1000000"),
        ([-1, 5], {}, "token id -1"),
        ([5] * (POSITIONS + 1), {}, "last position"),
        ([5], {"max_new_tokens": POSITIONS + 1}, "last position"),
        ([5], {"forced_prefix": (7, 10**6)}, "token id 1000000"),
        ([5], {"bad_words_ids": ((7, -2),)}, "token id -2"),
    ],
)
def test_nothing_outside_the_models_tables_reaches_the_c_code(source, changes, cause, beams, bart):
    rules = replace(bart.checkpoint.rules, **changes)
    with pytest.raises(specdec.SpecDecError, match=cause):
        bart._engine.complete([Request(source, rules, Settings(Strict(), beams=beams))])


ON_ONE_CORE = """
import os, sys, time, specdec
generator = specdec.load(sys.argv[1], drafter="none", device="cpu", threads=2)
expected, library = generator.generate(["a b c"]), generator._engine.model.native.library
core = min(os.sched_getaffinity(0))
for thread in os.listdir("/proc/self/task"):
    os.sched_setaffinity(int(thread), [core])
for _ in range(2000):
    assert generator.generate(["a b c"]) == expected
    if library.team_size(2) == 1:
        break
else:
    sys.exit("it kept two threads")
while library.team_size(2) == 1:  # it tries again after a pause
    time.sleep(0.05)
"""


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs Linux")
def test_threads_that_share_a_core_give_way_to_one(tiny):
    subprocess.run([sys.executable, "-c", ON_ONE_CORE, tiny("bart")], check=True, timeout=120)
