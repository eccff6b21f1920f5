"""Plain text: which lines are one paragraph, and what parsing costs."""

import textwrap
import tracemalloc

import pytest
from document_tools import translated

from specdec.documents.cancel import cancellable
from specdec.documents.formats import Context, format_named, parse
from specdec.documents.segments import segments_of

ITEMS = [
    "red cotton shirt with a pocket",
    "blue sweater with a round neck",
    "black leather shoes for winter",
    "small green bag with two pockets",
]
PARAGRAPH = (
    "The committee met on Tuesday to discuss several plans for the coming year. Most members "
    "voted against them, although nobody could say what else should happen."
)


def sources(text):
    return [segment.source for segment in segments_of(parse(text, "text").pieces)]


@pytest.mark.parametrize(
    "lines",
    [
        ITEMS,
        ITEMS[:2],
        [item.upper() for item in ITEMS],
        [f"{item}." for item in ITEMS],
        [*ITEMS[:3], f"{ITEMS[3]}."],
        [
            "Name each file that is looked for",
            "Record the memory that is needed",
            "Skip the weights when they are tied",
        ],
        ["Things that we sell in the shop:", *ITEMS],
        [*ITEMS * 5, "a light coat that you can sleep in", "warm socks to put your feet into"],
        [
            "The river runs beside the hill,",
            "The boats are lying dark and still,",
            "The miller sleeps, the day is done,",
            "And home we wander, one by one.",
        ],
    ],
)
def test_a_list_has_a_line_for_each_line(lines):
    output = translated("\n".join(lines), lambda text: text.replace("e", "ee")).text
    assert sources("\n".join(lines)) == lines
    assert output.count("\n") == len(lines) - 1


@pytest.mark.parametrize("case", [str, str.lower, str.upper])
def test_a_wrapped_paragraph_is_one_segment_in_any_case(case):
    for width in range(36, 100):
        text = textwrap.fill(case(PARAGRAPH), width)
        assert sources(text) == [text]


@pytest.mark.parametrize(
    ("prefix", "text"),
    [
        ("(b) ", "The tenant must keep every room clean\n    during the whole lease; and"),
        ("1.6. ", "A guest means any person staying\n     overnight in the house"),
        ("* ", "reader: report a clear error message\nwhen the name is empty"),
        ("", "Search no longer skips long lines near\nbinary data. [since version 2]"),
        ("", "You can write to the office in Boston\nwhenever you need another copy"),
    ],
)
def test_a_wrapped_item_needs_no_full_stop(prefix, text):
    assert sources(prefix + text) == [text]


def test_wrapping_again_starts_no_line_with_a_bullet():
    for width in range(36, 70):
        [segment] = segments_of(parse(textwrap.fill(PARAGRAPH, width), "text").pieces)
        output = segment.write([PARAGRAPH.replace(" t", " - t")])
        assert " - t" in output
        assert "\n-" not in output


@pytest.mark.parametrize("output", ["- One\ttwo\n\nThree", "One two\n\nThree", "One\ttwo\n\n>"])
def test_the_structure_is_blocks_bullets_and_columns(output):
    structure = format_named("text").structure
    assert structure("1. Mai\tzwei\n\nDrei\nvier") == structure("One\ttwo\n\nThree")
    assert structure(output) != structure("One\ttwo\n\nThree")


@pytest.mark.parametrize(
    ("format", "unit"),
    [("text", "house\n"), ("csv", "house\n"), ("srt", "1\n0:0:1,0 --> 0:0:2,0\nHouse.\n\n")],
)
def test_many_short_lines_take_little_memory_and_can_be_cancelled(format, unit):
    text, checks = unit * 5000, [0]
    context = Context(columns=["house"] * (format == "csv"))

    def check():
        checks[0] += 1

    parse(unit * 2, format, context)
    tracemalloc.start()
    try:
        with cancellable(check):
            document = parse(text, format, context)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert sum(1 for _ in segments_of(document.pieces)) == 5000 - (format == "csv")
    assert peak < 500 * text.count("\n")
    assert checks[0] >= 5000
