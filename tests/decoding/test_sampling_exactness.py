"""Samples follow the verifier's distribution, whatever drafts them."""

from collections import Counter
from functools import cache, partial

import pytest
import torch
from attached_tools import Untrained
from exact import SIGNIFICANCE, enumerate_outputs, p_value
from scripted import Scripted

import specdec
from specdec.decoding import acceptance
from specdec.decoding.drafting import Description
from specdec.drafters.choice import DrafterChoice
from specdec.drafters.independent.drafter import IndependentDrafter
from specdec.drafters.independent.model import SpecDrafter, SpecDrafterConfig
from specdec.drafters.ngram import NgramDrafter, Ngrams
from specdec.kernels.bindings import find_library
from specdec.loaders.opening import open_verifier
from specdec.model.recording import Graphs

TEXT = "to a of the to"
SAMPLES = 600
SHAPINGS = {
    "temperature": {"temperature": 0.6},
    "top-k": {"top_k": 3},
    "top-p": {"top_p": 0.85},
}


class Fixed:
    """Drafts from one distribution, `stated`. It draws by `draw(row, history)` if that is given."""

    def __init__(self, stated, draw=None):
        self.stated, self.draw = stated, draw or self.honestly

    def honestly(self, row, history):
        return row.sampler.sample(self.stated.log(), history)[0]

    def start(self, state, rows):
        return None

    def draft(self, state, rows):
        drafts = [[] for _ in rows]
        for row, tokens in zip(rows, drafts, strict=True):
            while len(tokens) < row.limit:
                tokens.append(self.draw(row, row.tokens + tokens))
        stated = [[self.stated] * len(tokens) for tokens in drafts]
        return specdec.Draft.from_lists(drafts, probabilities=stated)


SELF = pytest.param("self", marks=pytest.mark.skipif(not find_library(), reason="needs the C code"))


class World:
    """A tiny BART that may say five tokens, under rules that depend on what it has said."""

    def __init__(self, tiny, reference, folder):
        self.tiny, self.reference, self.folder = tiny, reference("bart"), folder
        self.config = open_verifier(tiny("bart")).config
        self.size = self.config.decoder.vocab_size
        self.allowed = sorted(set(self.reference.tokenizer(TEXT)["input_ids"][-5:]))
        self.rules = {
            "suppress_tokens": sorted(set(range(self.size)) - set(self.allowed)),
            "no_repeat_ngram_size": 2,
            "repetition_penalty": 1.3,
            "min_new_tokens": 1,
            "max_new_tokens": 4,
            "forced_eos_token_id": "none",
        }
        self.exact = cache(lambda **by: enumerate_outputs(self.reference, TEXT, self.rules, **by))
        self.generator = cache(self.load)

    def load(self, drafter):
        if isinstance(drafter, str) and drafter not in ("none", "copy", "self"):
            drafter = getattr(self, drafter)()
        if not isinstance(drafter, partial):
            return specdec.load(self.tiny("bart"), drafter=drafter, device="cpu")
        plain = self.generator("none")
        described = Description("built in", lambda _: lambda _: drafter(), samples=True)
        return plain.with_drafter(DrafterChoice.alone(described))

    def sample(self, drafter, count=SAMPLES, **options):
        options = self.rules | {"sample": True, "seed": 1, "batch_size": 150} | options
        return self.generator(drafter).generate([TEXT], num_samples=count, **options)

    def over_allowed(self, weights):
        return torch.zeros(self.size).index_put(
            (torch.tensor(self.allowed),), torch.tensor(weights)
        )

    def model(self):
        return self.tiny("bart", seed=1)

    def ngram(self):
        eos, a, b, c, d = self.allowed
        return partial(
            NgramDrafter, Ngrams.count([[a, b, eos], [b, d, a], [d, c, c, a, eos]], 2, self.size)
        )

    def attached(self):
        return Untrained(self.tiny("bart"), texts=[TEXT]).save(self.folder)

    def independent(self):
        torch.manual_seed(0)
        model = SpecDrafter(SpecDrafterConfig(self.config, block_size=3, copies_source=True))
        model.output.bias.data[self.rules["suppress_tokens"]] = -100
        return partial(IndependentDrafter, model.eval(), Graphs(model.device, records=False))

    def liar(self):
        """It draws from the top two tokens, cold, and states all five, in bfloat16."""
        drawn_from = self.over_allowed([0, 0, 0, 0.1, 0.9]).log()
        stated = self.over_allowed([0.1, 0.1, 0.2, 0.25, 0.35]).bfloat16()
        return Fixed(stated, lambda row, history: row.sampler.sample(drawn_from, history)[0])


@pytest.fixture(scope="module")
def world(tiny, reference, tmp_path_factory):
    return World(tiny, reference, tmp_path_factory.mktemp("drafter"))


def outputs(results):
    return [tuple(result.token_ids) for result in results]


@pytest.mark.parametrize("shaping", SHAPINGS)
@pytest.mark.parametrize(
    "drafter", ["none", "copy", SELF, "model", "ngram", "attached", "independent", "liar"]
)
def test_whole_outputs_have_the_verifiers_probabilities(drafter, shaping, world):
    # The default block size drops tokens by their confidence, and a fixed one does not.
    adapts = drafter == "none" or (drafter in ("model", "ngram") and shaping == "temperature")
    block_size = None if adapts else 3
    results = world.sample(drafter, block_size=block_size, **SHAPINGS[shaping])
    assert p_value(outputs(results), world.exact(**SHAPINGS[shaping])) > SIGNIFICANCE
    saved = sum(len(result.token_ids) - result.passes for result in results)
    assert saved > SAMPLES / 20 or drafter == "none"


def test_temperature_then_top_k_then_top_p(world):
    shaping = {"temperature": 2.5, "top_k": 4, "top_p": 0.7}
    assert p_value(outputs(world.sample("model", **shaping)), world.exact(**shaping)) > SIGNIFICANCE


@pytest.mark.parametrize("shaping", SHAPINGS)
def test_the_test_notices_a_setting_that_is_ignored(shaping, world):
    assert p_value(outputs(world.sample("none", **SHAPINGS[shaping])), world.exact()) < 1e-6


@pytest.mark.parametrize(
    ("drafter", "shaping"),
    [("model", "temperature"), ("ngram", "top-k"), ("model", "top-p"), ("copy", "temperature")],
)
def test_the_test_notices_a_draw_from_p_in_the_place_of_the_residual(
    drafter, shaping, world, monkeypatch
):
    # A point mass has a residual only under lenience, so it gets too little of that to matter.
    options = {"block_size": 3, "lenience": 1 - 1e-9, **SHAPINGS[shaping]}
    exact = world.exact(**SHAPINGS[shaping])
    assert p_value(outputs(world.sample(drafter, **options)), exact) > SIGNIFICANCE
    # The fault can be put only into the PyTorch step.
    monkeypatch.setenv("SPECDEC_NATIVE", "0")
    monkeypatch.setattr(world, "generator", cache(world.load))
    assert p_value(outputs(world.sample(drafter, **options)), exact) > SIGNIFICANCE
    monkeypatch.setattr(acceptance, "residual", lambda p, q: p)
    assert p_value(outputs(world.sample(drafter, **options)), exact) < 1e-6


@pytest.mark.parametrize("lenience", [1, 0.6, 0.25])
@pytest.mark.parametrize("weights", [[0, 0.1, 0.2, 0.3, 0.4], [0, 0, 0, 1.0, 0]])
def test_lenience_keeps_the_papers_share_and_bounds_each_token(weights, lenience, world):
    p, count = torch.zeros(world.size), 1500
    for output, chance in world.exact().items():
        p[output[0]] += chance
    q = world.over_allowed(weights)
    options = {"block_size": 1, "max_new_tokens": 2, "lenience": lenience}
    if q.max() == 1:  # a drafter that states no distribution
        drafter = Scripted(lambda source, output, limit: [q.argmax().item()])
    else:
        drafter = Fixed(q)
    results = world.sample(drafter, count, **options)

    def margin(chance):
        return 3.5 * (chance * (1 - chance) / count) ** 0.5 + 1e-6

    kept = torch.minimum(p / lenience, q)
    share_kept = sum(result.passes == 1 for result in results) / count
    assert abs(share_kept - kept.sum()) < margin(kept.sum().clamp(max=1))
    left = (p - lenience * q).clamp(min=0)
    expected = kept + (1 - kept.sum()) * left / left.sum()
    seen = Counter(result.token_ids[0] for result in results)
    for token in world.allowed:
        share, bound = seen[token] / count, (p[token] / lenience).clamp(max=1)
        assert abs(share - expected[token]) < margin(expected[token].clamp(0, 1))
        assert share < bound + margin(bound)
