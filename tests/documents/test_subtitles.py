"""SRT and WebVTT: which words each cue gets. pysubs2 reads the outputs."""

import re

import pysubs2
import pytest
from document_tools import T5, translated

from specdec.documents.formats import parse
from specdec.documents.proof import damaging_segments
from specdec.documents.segments import plain_text, segments_of

LINES = ["today we are going to cook", "a simple soup with potatoes", "and you need a large pot"]
ROLLING = [LINES[0], "\n".join(LINES[:2]), "\n".join(LINES[1:])]


def subtitles(cues, format="srt"):
    point, header = (",", "") if format == "srt" else (".", "WEBVTT\n\n")
    return header + "\n".join(
        f"{n}\n00:00:{n:02}{point}000 --> 00:00:{n + 1:02}{point}000\n{cue}\n"
        for n, cue in enumerate(cues, 1)
    )


def backwards(text):
    """A model that moves every word, so a word of another cue would show."""
    return " ".join(f"{word}o" for word in re.findall(r"\w+", text.lower())[::-1])


def shown(document, format="srt"):
    """Each cue's lines, as a player shows them."""
    cues = pysubs2.SSAFile.from_string(re.sub(r"<\d[\d:.]+>", "", document), format)
    return [cue.plaintext.strip().split("\n") for cue in cues]


def segments(cues, format="srt"):
    pieces = parse(subtitles(cues, format), format).pieces
    return [plain_text(segment.parts) for segment in segments_of(pieces)]


@pytest.mark.parametrize("format", ["srt", "vtt"])
@pytest.mark.parametrize(
    "cues",
    [
        ROLLING,
        [f"{LINES[0]},"] * 2,
        ["\n".join([*LINES, "with a lid.", "so get it."][n : n + 3]) for n in range(3)],
        ["today we", "today we are going", "today we are going to cook."],
        LINES,
    ],
    ids=["two rows", "shown twice", "three rows", "growing", "no punctuation"],
)
def test_a_cue_keeps_its_words_and_repeats_what_it_repeated(cues, format):
    output = translated(subtitles(cues, format), backwards, format).text
    assert shown(output, format) == [[*map(backwards, cue.split("\n"))] for cue in cues]


def test_a_line_with_timed_words_reads_as_its_repeat_does():
    timed = "today<00:00:01.200><c> we</c><00:00:01.400><c> are</c><00:00:01.600><c> cooking</c>"
    cues = [f" \n{timed}", "today we are cooking\n ", "today we are cooking\na simple soup"]
    model = {"today we are cooking": "heute kochen wir", "a simple soup": "eine Suppe"}
    output = translated(subtitles(cues, "vtt"), model.__getitem__, "vtt").text
    assert shown(output, "vtt") == [["heute kochen wir"]] * 2 + [["heute kochen wir", "eine Suppe"]]
    assert re.findall("<[^<>]*>", output) == re.findall("<[^<>]*>", timed)


def test_a_repeated_cue_keeps_its_sentence_whole():
    assert segments(["We walk to\nthe river,"] * 2) == ["We walk to the river,"] * 2


@pytest.mark.parametrize(
    "cues",
    [
        ["♪ We walk to the river ♪", "where is the boat?"],
        ["♪ We walk to the river", "where is the boat?"],
        ["♪ We walk to\nthe river ♪\nWhere is the boat?"],
        ["♫ We walk to the river\nWhere is the boat?"],
        ["# We walk to the river #", "Where is the boat?"],
        ["<i>We walk to the river</i>", "Where is the boat?"],
        ["We walk to the river", "♪ where is the boat? ♪"],
        ["<v Ann>We walk to the river", "<v Bob>where is the boat?"],
        ["<v Ann>We walk to the river</v> <v Bob>where is the boat?</v>"],
        ["- We walk to the river\\N- Where is the boat?"],
    ],
)
def test_a_song_or_a_turn_does_not_run_into_the_next(cues):
    assert [*map(str.lower, segments(cues))] == ["we walk to the river", "where is the boat?"]


def test_a_named_speaker_starts_a_turn_and_the_same_voice_goes_on():
    cues = ["Ann Lee: We walk to the river", "Bob: Why?"]
    assert segments(cues) == cues
    assert segments(["<v Ann>We walk to</v>", "<v Ann>the river.</v>"]) == ["We walk to the river."]


def test_substations_line_break_and_space_are_kept():
    source = subtitles([r"\h\hThe house\Nis very\hold.", r"Go.\N\NNow.\N"])
    model = {"The house is very old.": "Das Haus ist sehr alt.", "Go.": "Geh.", "Now.": "Jetzt."}
    output = translated(source, model.__getitem__, "srt").text
    assert output == subtitles([r"\h\hDas Haus\Nist sehr\halt.", r"Geh.\N\NJetzt.\N"])


@pytest.mark.parametrize("format", ["srt", "vtt"])
@pytest.mark.parametrize(
    "text", ["", "Ja.\n\nSo.", "<b>Ja.", r"Ja\Nso.", "Ja --> so.", "Ja.\n00:08.000 --> 00:09.000"]
)
def test_the_proof_finds_the_cue_that_was_damaged(format, text):
    document = parse(subtitles(["Yes.", "No."], format), format)
    first, second = segments_of(document.pieces)
    assert damaging_segments(document, {first: text, second: "Nein,\nnie."}) == [first]


@pytest.mark.parametrize(
    ("cues", "expected"),
    [
        (
            [
                "<v Chair>We have to decide.</v>",
                "<v.loud R&amp;D>We need two\nmore days.</v>",
                "<v.loud R&amp;D>Or three.</v> <v Chair>Fine.</v>",
            ],
            "Chair: We have to decide. R&D: We need two more days. Or three. Chair: Fine.",
        ),
        (ROLLING, " ".join(LINES)),
        (["today we", "today we cook"], "today we cook"),
    ],
)
def test_a_summary_reads_the_speakers_and_each_line_once(command, tmp_path, cues, expected):
    """A text this short is its own summary, so the output is what the model would read."""
    (path := tmp_path / "meeting.vtt").write_text(subtitles(cues, "vtt"))
    assert command("summarize", T5, path)[:2] == (0, f"{expected}\n")
