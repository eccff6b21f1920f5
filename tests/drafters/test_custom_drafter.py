"""What a drafter of one's own is shown, from batch to batch of a call."""

import gc
import weakref

import pytest
from tiny import SENTENCES

import specdec

LENGTHS = {"min_new_tokens": 6, "max_new_tokens": 6, "block_size": 2}


class Sources(dict):
    """A state: the source's tokens, by slot."""


class Witness:
    def __init__(self, on_draft=lambda state, rows: None):
        self.on_draft, self.states, self.slots = on_draft, [], set()

    def start(self, state, rows):
        if state is None:
            self.states.append(weakref.ref(state := Sources()))
        state |= {row.slot: row.tokens for row in rows}
        self.slots |= state.keys()
        return state

    def draft(self, state, rows):
        self.on_draft(state, rows)
        return specdec.Draft.from_lists([[10][: row.limit] for row in rows])


@pytest.mark.parametrize("batch_size", [1, 2])
@pytest.mark.parametrize(("beam", "slots_each"), [(1, 1), (3, 6)])
def test_a_call_has_one_state_and_its_slots_stay_bounded(beam, slots_each, batch_size, tiny):
    generator = specdec.load(tiny("bart"), drafter=(drafter := Witness()), device="cpu")
    for calls in (1, 2):
        generator.generate(SENTENCES[:8], beam=beam, batch_size=batch_size, **LENGTHS)
        assert len(drafter.states) == calls
    assert max(drafter.slots) < batch_size * slots_each
    generator.generate(["a"], batch_size=batch_size)
    gc.collect()
    assert [state() for state in drafter.states[:2]] == [None, None]


@pytest.mark.parametrize("beam", [1, 3])
def test_after_a_failed_pass_two_batches_share_no_slot(beam, tiny):
    texts = SENTENCES[:6]
    sources, failures = {}, [ValueError("once")]

    def check(state, rows):
        if failures:
            raise failures.pop()
        for row in rows:  # a row's first token is the number of its text
            if len(row.tokens) > 1:
                sources.setdefault(row.tokens[1], set()).add(tuple(state[row.slot]))

    generator = specdec.load(tiny("bart"), drafter=Witness(check), device="cpu")
    prefixes = list("012345")
    generator.generate(texts, beam=beam, batch_size=2, target_prefix=prefixes, **LENGTHS)
    assert [len(own) for own in sources.values()] == [1] * len(texts)


@pytest.mark.parametrize(
    "call", [lambda own: own.generate(["a"]), lambda own: own.rescore(["a"], ["b"])]
)
def test_a_drafter_cannot_call_its_own_generator(call, tiny):
    generator = specdec.load(tiny("bart"), drafter=Witness(lambda *_: call(generator)))
    with pytest.raises(specdec.SpecDecError, match="the Generator that it drafts for"):
        generator.generate(["a"], **LENGTHS)
