"""Drafters that follow a script, and a way to watch the passes."""

from dataclasses import replace

from tiny import SENTENCES

import specdec
from specdec.decoding.acceptance import Strict
from specdec.decoding.beam_native import NativeBeamStep
from specdec.decoding.drafting import Row
from specdec.decoding.logit_rules import LogitRules
from specdec.decoding.native import NativeStep
from specdec.decoding.request import Request, Settings
from specdec.decoding.torch_step import TorchStep
from specdec.io.reading import Input
from specdec.model.blocks import Block
from specdec.model.transformer import EncoderDecoder
from specdec.options import Options
from specdec.preprocess import Preprocessor

SHORT = {"min_new_tokens": 10, "max_new_tokens": 10}


class Scripted:
    """`guess(source tokens, output so far, limit)` gives each row's draft."""

    def __init__(self, guess=None):
        self.guess = guess

    def start(self, state, rows):
        return (state or {}) | {row.slot: row.tokens for row in rows}

    def draft(self, state, rows):
        drafts = [self.guess(state[row.slot], row.tokens[1:], row.limit) for row in rows]
        return specdec.Draft.from_lists(drafts)


def following(tokens, wrong_at=None):
    """Drafts the rest of `tokens`, with another token at index `wrong_at` of every draft."""

    def guess(source, output, limit):
        draft = tokens[len(output) :][:limit]
        return [other_than(t) if index == wrong_at else t for index, t in enumerate(draft)]

    return guess


def other_than(token):
    return 11 if token == 10 else 10


def running_row(source, tokens, limit, threshold=0.0, rules=None, slot=0):
    """As a built-in drafter meets it."""
    request = Request(source, rules or LogitRules(tokens[0], (), 100), Settings(Strict()))
    request.slot, request.tokens = slot, tokens
    return replace(Row.of(request), limit=limit, threshold=threshold)


def before_each_pass(monkeypatch, watch):
    """Call `watch(cache, blocks)` before each pass of a step, in PyTorch or in C."""
    decode, inputs, verify = EncoderDecoder.decode, TorchStep._message, NativeStep.verify

    def watched_decode(model, cache, blocks, *rest):
        watch(cache, blocks)
        return decode(model, cache, blocks, *rest)

    def watched_inputs(step, rows, blocks, *rest):
        watch(step.cache, blocks)
        return inputs(step, rows, blocks, *rest)

    def watched_verify(step, rows, blocks, most_passes=1):
        watch(step.cache, blocks)
        return verify(step, rows, blocks)

    def watched_advance(step, searches, *rest, advance=NativeBeamStep.advance):
        watch(step.cache, [Block.root(each.request.slot, 0) for each in searches])
        return advance(step, searches, *rest)

    monkeypatch.setattr(NativeBeamStep, "advance", watched_advance)
    monkeypatch.setattr(EncoderDecoder, "decode", watched_decode)
    monkeypatch.setattr(TorchStep, "_message", watched_inputs)
    monkeypatch.setattr(NativeStep, "verify", watched_verify)


def request_for(generator, text=SENTENCES[0], **options):
    preprocessor = Preprocessor(generator.checkpoint, Options(**SHORT | options))
    return preprocessor.request(Input("", text))


def drain(engine):
    """Each step's requests."""
    return list(iter(engine.step, []))
