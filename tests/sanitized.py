"""Decode requests of random sizes on one build of the C code. test_sanitizers.py runs this."""

import json
import random
import sys
from collections import Counter
from dataclasses import replace

import torch

from specdec.decoding.acceptance import Relaxed, Sampling, Strict
from specdec.decoding.request import Request, Settings
from specdec.decoding.rescoring import Pair
from specdec.decoding.sampler import SamplingSettings
from specdec.drafters.choice import DrafterChoice, choose_drafter
from specdec.drafters.copy import HINT_DRAFTER
from specdec.engine.engine import Engine
from specdec.kernels import bindings
from specdec.loaders.opening import open_verifier
from specdec.model import backend
from specdec.options import BeamSettings

# `auto` reads a hint only where that pays, so the hint drafter also runs by itself.
HINT = DrafterChoice.alone(replace(HINT_DRAFTER, needs_hint=False))
# Around the sizes of vectors, tiles, panels and the first cache.
EDGES = [size + step for size in (4, 6, 8, 12, 16, 32, 64, 128) for step in (-1, 0, 1)]
LONGEST_SOURCE, LONGEST_OUTPUT, LONGEST_HINT, LARGEST_BLOCK, LARGEST_BATCH = 300, 80, 5000, 40, 14
WAYS = ["greedy", "beams", "relaxed", "greedy", "sampling", "rescoring"]


class Counted:
    """A library that counts the calls of each entry point."""

    def __init__(self, library):
        self._library, self.calls = library, Counter()

    def __getattr__(self, name):
        self.calls[name] += 1
        return getattr(self._library, name)


class Sizes(random.Random):
    def size(self, most):
        """From 1 to `most`: an end of that range, an edge, or of any order of magnitude."""
        anything = round(most ** self.random())
        return min(self.choice([1, most, self.choice(EDGES), anything, anything]), most)

    def tokens(self, count, stack):
        """They repeat, so that copying finds matches. The table's last row is often among them."""
        last = stack.vocab_size - 1
        kinds = [last, *(self.randint(3, last) for _ in range(self.size(count)))]
        return self.choices(kinds, k=count)


def random_settings(draw, drafter, way):
    block_size = draw.choice([None, *[draw.size(drafter.max_block_size or LARGEST_BLOCK)] * 3])
    settings = Settings(Strict(), block_size=block_size, batch_size=draw.size(LARGEST_BATCH))
    if way == "relaxed":
        return replace(settings, acceptance=Relaxed(1 + draw.size(10**5), 50.0))
    if way == "sampling":
        sampling = SamplingSettings(
            seed=1,
            temperature=draw.choice([1, 1e-40, 0.5, 1e40]),
            top_k=draw.choice([None, draw.size(10**5)]),
            top_p=draw.choice([1, draw.random()]),
        )
        settings = replace(settings, log_prob_temperature=draw.choice([1, 2]))
        return replace(settings, acceptance=Sampling(draw.choice([1, 0.5])), sampling=sampling)
    if way == "beams" and drafter.serves_beams:
        return replace(settings, beams=BeamSettings(1 + draw.size(5)))
    return settings


def random_requests(draw, checkpoint, settings):
    encoder, decoder = checkpoint.config.encoder, checkpoint.config.decoder
    # Limits for the whole batch, as one request's large buffers can hide another's overflow.
    count = draw.size(3 if settings.beams else LARGEST_BATCH)
    longest_source = draw.size(min(encoder.max_positions or LONGEST_SOURCE, LONGEST_SOURCE))
    longest_output = 1 + draw.size(min(decoder.max_positions or LONGEST_OUTPUT, LONGEST_OUTPUT) - 1)
    for number in range(count):
        length = max(draw.size(longest_output), longest_output * (number == 0))
        rules = replace(
            checkpoint.rules,
            max_new_tokens=length,
            min_new_tokens=draw.choice([0, length]),
            forced_prefix=tuple(draw.tokens(draw.size(length), decoder)[: draw.choice([0, -1])]),
            no_repeat_ngram_size=draw.choice([0, 0, 2, draw.size(length)]),
            repetition_penalty=draw.choice([1.0, 1.3]),
            bad_words_ids=(tuple(draw.tokens(draw.size(9), decoder)),),
        )
        source = draw.tokens(draw.size(longest_source), encoder)
        hint = draw.tokens(draw.size(LONGEST_HINT), decoder)
        yield Request(source, rules, settings, number, hint=hint)


def check_round(draw, checkpoint, plain, engine, way):
    settings = random_settings(draw, engine.drafter, way)
    requests = list(random_requests(draw, checkpoint, settings))
    if way == "long source":  # past T5's default limit
        source = draw.tokens(draw.randint(4097, 4200), checkpoint.config.encoder)
        rules = replace(checkpoint.rules, min_new_tokens=9, max_new_tokens=9)
        engine.complete([Request(source, rules, replace(settings, block_size=4))])
    elif way == "rescoring":
        targets = {r: [r.rules.start_token, *r.hint[: r.rules.max_new_tokens]] for r in requests}
        engine.rescore([Pair(request.source, target) for request, target in targets.items()])
    elif isinstance(settings.acceptance, Strict):
        # A write past a buffer's part, such as a slot of the cache, shows only in the result.
        without_drafts = replace(settings, block_size=None)
        expected = plain.complete([replace(each, settings=without_drafts) for each in requests])
        assert [r.outputs for r in engine.complete(requests)] == [r.outputs for r in expected]
    else:
        engine.complete(requests)


def main(path, seed, rounds, models):
    library = Counted(bindings.open_build(path))
    backend.find_library = lambda: library
    for verifier, dtype, drafters, ways in json.loads(models):
        checkpoint = open_verifier(verifier)
        plain = Engine.load(
            checkpoint, DrafterChoice("none", []), backend.Backend.choose("cpu", dtype)
        )
        for index, name in enumerate(drafters):
            engine = plain.with_drafter(
                HINT if name == "hint" else choose_drafter(name, checkpoint)
            )
            for number, way in enumerate(ways * int(rounds)):
                print(verifier, dtype, name, number, way, file=sys.stderr, flush=True)
                draw = Sizes(repr([seed, checkpoint.config.decoder.vocab_size, index, number]))
                torch.set_num_threads(draw.choice([1, 1, 2]))
                check_round(draw, checkpoint, plain, engine, way)
    print(json.dumps(library.calls))


if __name__ == "__main__":
    main(*sys.argv[1:])
