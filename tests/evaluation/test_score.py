"""`specdec score` and the metrics behind it."""

import gzip
import json
import math
import re
import subprocess
import sys
import unicodedata
from argparse import ArgumentParser
from pathlib import Path

import pytest
import sacrebleu
from fairseq_tools import LOGGING, entries
from rouge_score.rouge_scorer import RougeScorer

from specdec.cli.main import main
from specdec.cli.score import add_flags
from specdec.errors import SpecDecError
from specdec.evaluation.metrics import METRICS, Yardstick, score
from specdec.evaluation.sentences import split_sentences

MANUAL = Path(__file__).parents[2] / "docs" / "scoring.md"
HYP = ["The cats were sitting on the mat.", "Jürgen runs a well-known café.", "It rains today."]
REF = ["The cat was sitting on the mat.", "Jürgen is running a well-known café.", "Today it rains."]
OTHER = ["The cats were sitting on a rug.", "Jürgen runs a famous café.", "It is raining today."]
LOG = [LOGGING, *(line for n in (2, 0, 1) for line in entries(n, HYP[n], REF[n])), LOGGING]


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Writes lines to a file in the working folder, which starts with hyp, ref, other and log."""
    monkeypatch.chdir(tmp_path)

    def save(name, lines, encoding="utf-8"):
        Path(name).write_bytes("".join(f"{line}\n" for line in lines).encode(encoding))

    for name, lines in {"hyp": HYP, "ref": REF, "other": OTHER, "log": LOG}.items():
        save(name, lines)
    return save


@pytest.fixture
def command(write, capfd):
    def run(arguments):
        capfd.readouterr()
        return main(["score", *arguments.split()]), *capfd.readouterr()

    return run


@pytest.fixture
def scores(command):
    def run(arguments):
        code, out, err = command(f"{arguments} --format json")
        assert code == 0, err
        return {key: result["score"] for key, result in json.loads(out).items()}

    return run


def test_json_maps_each_metric_to_its_score(command):
    code, out, err = command("-i hyp -r ref --metrics bleu chrf rouge --format json")
    results = json.loads(out)
    assert (code, err) == (0, "")
    assert list(results) == ["bleu", "chrf", "rouge1", "rouge2", "rougeL", "rougeLsum"]
    assert all(1 < r["score"] < 100 and r["format_version"] == 1 for r in results.values())
    assert results == score(HYP, [REF], ["bleu", "chrf", "rouge"])


def test_a_perfect_output_scores_exactly_100():
    assert {result["score"] for result in score(REF, [REF], METRICS).values()} == {100}


def test_a_blank_output_scores_0():
    assert {result["score"] for result in score(["", " ", ""], [REF], METRICS).values()} == {0}


@pytest.mark.parametrize("references", [[REF], [REF, OTHER]])
def test_scores_are_the_libraries(references):
    results = score(HYP, references, ["bleu", "chrf", "rouge"])
    expected = {
        "bleu": sacrebleu.corpus_bleu(HYP, references).score,
        "chrf": sacrebleu.corpus_chrf(HYP, references).score,
    }
    scorer = RougeScorer(["rouge1", "rouge2", "rougeL", "rougeLsum"], use_stemmer=True)
    rows = [scorer.score_multi(refs, hyp) for hyp, *refs in zip(HYP, *references, strict=True)]
    expected |= {key: sum(100 * row[key].fmeasure for row in rows) / 3 for key in rows[0]}
    assert {key: r["score"] for key, r in results.items()} == pytest.approx(expected, abs=1e-4)
    assert all(r["signature"].startswith(f"nrefs:{len(references)}|") for r in results.values())


def test_repeated_flags_add_up(scores):
    both = scores("-i hyp -r ref -r other --metrics bleu --metrics chrf")
    assert both == scores("-i hyp -r ref other")
    assert both["bleu"] > max(scores(f"-i hyp -r {name}")["bleu"] for name in ("ref", "other"))


def test_tokenize_reaches_bleu(write, scores):
    write("hyp", ["今天的天气非常好"])
    write("ref", ["今天的天气很好"])
    assert scores("-i hyp -r ref")["bleu"] == 0
    assert scores("-i hyp -r ref --tokenize zh")["bleu"] > 40


def compound(hypothesis, reference):
    return score([hypothesis], [[reference]], ["compound-bleu"])["compound_bleu"]


def test_compound_bleu_by_hand():
    # Seven tokens each, and only the last differs.
    result = compound("a very well-known old house", "a very well-known old home")
    assert result["score"] == round(100 * math.prod([6 / 7, 5 / 6, 4 / 5, 3 / 4]) ** 0.25, 4)


@pytest.mark.parametrize(
    ("text", "length"), [("ab-cd-ef", 5), ("a-b-c", 3), ("a-ä-c", 5), ("in- and", 2), ("end.", 1)]
)
def test_compounds_split_as_in_fairseq(text, length):
    assert compound(text, text)["hypothesis_length"] == length


@pytest.mark.parametrize("pair", [("a b - c", "a b-c"), ("a b c <unk>", "a b c <unk>")])
def test_compound_bleu_matches_no_dash_or_unknown_word_and_is_not_smoothed(pair):
    result = compound(*pair)
    assert (result["precisions"][0], result["score"]) == (75, 0)


def test_compound_bleu_is_labelled_and_out_of_the_column(command):
    table, apart = command("-i hyp -r ref --metrics compound-bleu bleu chrf")[1].split("\n\n")
    assert re.fullmatch(r"BLEU +\d+\.\d\d  nrefs:1\S+tok:13a\S+\nchrF +\d+\.\d\d  \S+", table)
    assert apart.startswith("compound-split BLEU (tokenized; not comparable with sacreBLEU): ")


@pytest.mark.parametrize("joint", [". ", " . ", "\t", "\n", ".<n>"])
def test_swapped_sentences_cost_rouge_l_but_not_lsum(joint):
    sentences = ["the dog barked all night", "nobody could sleep"]
    results = score([joint.join(sentences)], [[joint.join(sentences[::-1])]], ["rouge"])
    assert (results["rougeL"]["score"], results["rougeLsum"]["score"]) == (62.5, 100)


@pytest.mark.parametrize(
    "marked",
    [
        "Dr. J. Smith paid $3.50 in the U.S. on Monday.|Why?|Nobody knows!",
        'She said "Stop."|He (Mr. Lee) waited... and left.',
        "mr. lee left .|police came .",
    ],
)
def test_sentence_ends(marked):
    assert split_sentences([marked.replace("|", " ")]) == [marked.split("|")]


def test_tabs_between_words_are_the_only_breaks():
    found = split_sentences(["One. Two\tthree", "One. Two\t"])
    assert found == [["One. Two", "three"], ["One.", "Two"]]


@pytest.mark.parametrize(("with_tabs", "sentences"), [(9, 2), (10, 1)])
def test_a_set_that_was_split_already_is_split_no_further(with_tabs, sentences):
    assert len(split_sentences(["Why? Because.", *["one\ttwo"] * with_tabs])[0]) == sentences


@pytest.mark.parametrize(
    ("text", "metric", "warning"),
    [
        ("It rains , he said .", "bleu", "look tokenized"),
        ("It rains , he said .", "compound-bleu", None),
        ("It rains , he said .", "rouge", None),
        ("It rains, he said.", "bleu", None),
        ("It rains, he said.", "compound-bleu", "look detokenized"),
        ("It ra@@ ins", "bleu", "subword marks"),
        ("\u2581It \u2581ra ins", "chrf", "subword marks"),
        ("It <<unk>> today", "bleu", "dictionary lost a word"),
        (" ", "chrf", "blank in 1 of 1"),
        (unicodedata.normalize("NFD", "Grüße"), "chrf", "NFC"),
        ("今天的天气很好", "bleu", "--tokenize zh"),
        ("Идёт дождь", "rouge", None),
        ("Идёт дождь", "bleu", None),
    ],
)
def test_warnings_name_the_side(text, metric, warning, caplog):
    score([text], [["plain words"]], [metric])
    score(["plain words"], [["plain words"], [text]], [metric])
    sides = ["the hypotheses", "the references of set 2"] if warning else []
    for side, record in zip(sides, caplog.records, strict=True):
        assert record.name.startswith("specdec.")
        assert record.message.startswith(side)
        assert warning in record.message


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((HYP, [REF, REF[:2]], ["bleu"]), "3 hypotheses, but reference set 2 has 2"),
        ((HYP, REF, ["bleu"]), "reference lists"),
        ((HYP, [], ["bleu"]), "reference lists"),
        ((["a"], [[None]], ["bleu"]), "must be a string"),
        (([], [[]], ["bleu"]), "nothing to score"),
        ((HYP, [REF], "bleu"), "must be a list"),
    ],
)
def test_mistakes_in_python(arguments, message):
    with pytest.raises(SpecDecError, match=message):
        score(*arguments)


def test_logs_and_jsonl_score_as_their_text(write, scores):
    write("late", [LOGGING] * 2000 + LOG)
    write("rows", [json.dumps({"text": text, "passes": 3}) for text in HYP])
    plain = scores("-i hyp -r ref")
    assert scores("-i log") == scores("-i late") == scores("-i rows -r ref") == plain
    assert scores("-i log -r other") == scores("-i hyp -r other") != plain


def test_a_baseline_is_read_as_the_input_is(write, command):
    write("rows", [json.dumps({"text": text}) for text in HYP])
    Path("hyp.gz").write_bytes(gzip.compress("\r\n".join(HYP).encode("utf-8-sig")))
    plain, *others = (
        command(f"-i other -r ref --resamples 40 --baseline {name}")
        for name in ("hyp", "log", "rows", "hyp.gz")
    )
    assert plain[0] == 0
    assert others == [plain] * 3


def test_a_comparison_shows_the_same_figures_in_text_and_json(command):
    arguments = (
        "-i hyp --baseline other -r ref --metrics chrf compound-bleu --resamples 50 --seed 7"
    )
    text = command(arguments)[1]
    results = json.loads(command(f"{arguments} --format json")[1])
    assert text.endswith("50 resamples, seed 7\n")
    assert "not comparable with sacreBLEU" in text
    for result in results.values():
        found = result["comparison"]
        [row] = (line for line in text.splitlines() if line.endswith(f" {result['signature']}"))
        shown = [float(x) for x in re.findall(r"[+-]?\d+\.\d+", row)[:6]]
        scores = result["score"], found["baseline_score"], found["difference"]
        assert shown == pytest.approx([*scores, *found["interval"], found["p_value"]], abs=0.006)


def test_text_that_resembles_a_log(write, scores):
    write("visas", ["H-1\tvisas are scarce", "D-1 was the day before", "T-34"])
    assert scores("-i visas -r visas")["chrf"] == 100
    assert scores("-i log -r log --input-format text")["chrf"] == 100


def test_blank_lines_at_the_end_are_no_examples(write, scores):
    write("padded", [*HYP, "", " "])
    write("long", [*REF, "", " ", ""])
    clean = scores("-i hyp -r ref --metrics bleu rouge")
    for files in ("-i padded -r ref", "-i hyp -r long", "-i padded -r long"):
        assert scores(f"{files} --metrics bleu rouge") == clean


def test_a_blank_reference_is_a_missing_one(write, command):
    outputs = ["The train left.", "We ate lunch in the old park today."]
    first = ["The train left the station very early this morning.", outputs[1]]
    second = [" ", "We had lunch in the park."]
    # A reference that is given twice adds nothing, just as a missing one.
    files = {"two": outputs, "first": first, "second": second, "twice": [first[0], second[1]]}
    for name, lines in files.items():
        write(name, lines)
    for more in ("", "--baseline second"):
        flags = f"--metrics bleu chrf rouge compound-bleu --format json {more}"
        found, expected = (
            json.loads(command(f"-i two -r first {last} {flags}")[1])
            for last in ("second", "twice")
        )
        assert found["bleu"]["score"] == pytest.approx(57.50, abs=0.005)
        for key, result in expected.items():
            signature = result["signature"].replace("nrefs:2", "nrefs:var")
            assert "nrefs:var" in signature
            assert found[key] == result | {"signature": signature}
    # `tune` and `bench` score in this way.
    assert Yardstick([first, second], "bleu").of(outputs)[1] == found["bleu"]["score"]


def test_missing_references_do_not_change_where_the_others_are_split():
    outputs, marked = ["d e. a b c"] * 20, ["a b c. d e"] + ["x\ty"] * 10
    references = [[["z"] * 20, [*marked, *[rest] * 9]] for rest in ("", "x\ty")]
    found, expected = (score(outputs, each, ["rouge"])["rougeLsum"] for each in references)
    assert found["score"] == expected["score"]


@pytest.mark.parametrize(
    ("hypothesis", "reference", "expected"),
    [
        ("Die Bären mögen Äpfel.", "Die Büren mögen Öpfel.", 50),
        ("Идёт дождь", "идёт дождь.", 100),
        ("今天下雨", "今天很好", 50),
    ],
)
def test_rouge_reads_every_alphabet(hypothesis, reference, expected):
    found = score([hypothesis], [[reference]], ["rouge"])["rouge1"]
    assert found["score"] == expected
    assert "tok:unicode" in found["signature"]


def test_rouge_refuses_an_example_that_would_fill_the_memory():
    with pytest.raises(SpecDecError, match="example 2 is too long for ROUGE"):
        score(["a", "word " * 20000], [["a", "word " * 20000]], ["rouge"])


def test_files_as_people_save_them(write, scores):
    plain = scores("-i hyp -r ref")
    odd = [text.replace(" ", space, 1) for text, space in zip(HYP, "\r\u2028\x85", strict=True)]
    Path("odd.gz").write_bytes(gzip.compress("\r\n".join(odd).encode("utf-8-sig")))
    write("wide", REF, "utf-16")
    assert scores("-i odd.gz -r wide") == plain
    for encoding in ("latin-1", "utf-16-le", "utf-8"):
        write("hyp2", HYP, encoding)
        write("ref2", REF, encoding)
        assert scores(f"-i hyp2 -r ref2 --encoding {encoding}") == plain
        assert scores(f"-i hyp -r ref2 --reference-encoding {encoding}") == plain


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("-i hyp -r ref -r short", "3 in hyp, 2 in short"),
        ("-i log -r short", "3 in log, 2 in short"),
        ("-i padded -r short", r"5 in padded \(2 blank, first number 4\), 2 in short"),
        ("-i hyp", "give references with -r"),
        ("-i untargeted", "give references with -r"),
        ("-i hyp -r log", "-r takes plain text"),
        ("-i hyp -r ref --input-format fairseq", "hyp, .*no H- or D- lines"),
        ("-i hyp -r ref --input-format jsonl", "hyp, .*line 1 is not JSON"),
        ("-i empty -r empty", "empty is empty"),
        ("-i hyp -r absent", "cannot read absent"),
        ("-r -", "only once"),
        ("-i hyp -r latin", "line 2 of latin .*--encoding"),
        ("-i hyp -r latin --encoding latin-1", "hyp is UTF-8.*--reference-encoding"),
        ("-i log --reference-encoding latin-1", "needs a reference file"),
        ("-i absent --metrics bleu comet", "give them with --source"),
        ("-i hyp -r ref -s other", "--source applies only to comet"),
        ("-i hyp -r ref --comet-model a/b", "--comet-model applies only to comet"),
        ("-i hyp -r ref --source-encoding latin-1", "needs a source file"),
        ("-i hyp -r ref other -s other --metrics comet", "one set of references, not 2"),
        ("-i hyp -r ref -s short --metrics comet", "3 in hyp, 2 in short"),
        ("-i hyp -r ref -s log --metrics comet", "-s takes plain text"),
        ("-r ref -s - --metrics comet", "only once"),
        ("-r ref --baseline -", "only once"),
        ("-i hyp -r ref --baseline short", "3 in hyp, 2 in short"),
        ("-i log --baseline retargeted", "T- lines of log and retargeted differ"),
        ("-i hyp -r ref --seed 0", "--seed needs --baseline"),
        ("-i hyp -r ref --resamples 100", "--resamples needs --baseline"),
        ("-i hyp -r ref --baseline other --seed 0", "--seed must be 1 or more"),
        ("-i hyp -r ref --baseline other --resamples 39", "--resamples must be 40 or more"),
        ("-i hyp -r ref --metrics blue", "no metric 'blue'"),
        ("-i hyp -r ref --metrics chrf --tokenize zh", "only to bleu"),
    ],
)
def test_mistakes_get_one_line(arguments, message, write, command):
    write("short", REF[:2])
    write("padded", [*HYP, "", " "])
    write("empty", [])
    write("retargeted", [line for n in range(3) for line in entries(n, HYP[n], OTHER[n])])
    write("latin", REF, "latin-1")
    write("untargeted", entries(0, "a", "a") + entries(1, "b"))
    code, out, err = command(arguments)
    assert (code, out) == (2, "")
    assert re.fullmatch(f"specdec: error: .*{message}.*\n", err)


def test_a_piped_run_warns_once_and_imports_no_torch(write):
    program = (
        "import sys; from specdec.cli.main import main; sys.exit(main() or 'torch' in sys.modules)"
    )
    arguments = ["score", "-r", "ref", "--metrics", "rouge", "bleu", "--format", "json"]
    done = subprocess.run(
        [sys.executable, "-c", program, *arguments], input=b"a@@ b\nc\nd", capture_output=True
    )
    assert done.returncode == 0
    assert re.fullmatch(b"specdec: warning: the hypotheses hold subword marks.*\n", done.stderr)
    assert "rougeLsum" in json.loads(done.stdout)


def test_the_manual_has_every_flag():
    add_flags(parser := ArgumentParser(add_help=False))
    documented = set(re.findall("--[a-z-]+", MANUAL.read_text("utf-8")))
    assert set(re.findall("--[a-z-]+", parser.format_help())) <= documented


@pytest.fixture
def known(request, tmp_path):
    """Puts the outputs with published scores in the working folder."""
    corpora = request.config.getoption("--corpora") or pytest.skip("needs --corpora")
    for path in (request.config.invocation_params.dir / corpora / "scored").iterdir():
        (tmp_path / path.name).symlink_to(path)


@pytest.mark.usefixtures("known")
def test_known_wmt22_scores(scores):
    arguments = "-i wmt22.online-b.de -r wmt22.refA.de"
    assert scores(arguments) == {"bleu": 38.3685, "chrf": 64.6401}
    assert scores(f"{arguments} -r wmt22.refB.de --metrics bleu") == {"bleu": 52.3153}


@pytest.mark.usefixtures("known")
def test_known_rouge_scores(scores):
    found = scores("-i see2017.hyp.gz -r see2017.ref.gz --metrics rouge")
    assert [round(found[key], 2) for key in ("rouge1", "rouge2", "rougeLsum")] == [
        39.26,
        17.23,
        36.17,
    ]
