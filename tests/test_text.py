"""Plain text: which lines are one paragraph, and what parsing costs."""

import tracemalloc

from specdec.documents.cancel import cancellable
from specdec.documents.formats import parse
from specdec.documents.segments import segments_of


def test_many_short_lines_take_little_memory_and_can_be_cancelled():
    lines, checks = 10_000, [0]
    text = "house\n" * lines

    def check():
        checks[0] += 1

    parse("house", "text")
    tracemalloc.start()
    try:
        with cancellable(check):
            document = parse(text, "text")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert sum(1 for _ in segments_of(document.pieces)) == lines
    assert peak < 500 * lines
    assert checks[0] >= lines
