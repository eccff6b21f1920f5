"""The reader of fairseq-generate's logs."""

import pytest
from fairseq_tools import LOGGING, entries

from specdec.errors import SpecDecError
from specdec.evaluation.fairseq_log import LoggedOutput, read_log


def test_a_log_is_read_in_id_order_across_shards():
    shards = [[LOGGING, *(x for n in ids for x in entries(n, f"text {n}"))] for ids in ([10], [2])]
    rest = [line for n in (9, 8, 7, 6, 5, 4, 3, 1, 0) for line in entries(n, f"text {n}")]
    outputs = read_log(f"{line}\r\n" for line in [*shards[0], *shards[1], *rest])
    assert outputs == [LoggedOutput(f"text {n}", None, 2, None, "source") for n in range(11)]


def test_the_first_of_an_n_best_list_wins():
    best = [*entries(0, "best\tone", "target"), "A-0\t0-0", "I-0\t4", "E-0_1\tdraft"]
    second = ["H-0\t-1.5\tworse", "D-0\t-1.5\tworse", "P-0\t-1.0 -2.0 -1.5", "I-0\t9"]
    assert read_log(best + second) == [LoggedOutput("best\tone", "target", 2, 4, "source")]


def test_h_lines_serve_where_there_are_no_d_lines_and_may_be_empty():
    lines = ["H-0\t-1e-05\tword", "H-1\t-inf\t", "T-2", "H-2\t-0.5"]
    assert read_log(lines) == [LoggedOutput("word"), LoggedOutput(""), LoggedOutput("", "")]


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (entries(1, "a") + entries(3, "b"), r"2 of the ids from 0 to 3 \(0, 2\)"),
        (entries(10**15, "a"), r"\(0, 1, 2, 3, 4, \.\.\.\)"),
        ([*entries(0, "a"), "S-1\tcut short"], r"no D- line for 1 of the ids from 0 to 1 \(1\)"),
        ([*entries(0, "a"), "H-1\t-0.5\tcut short"], "no D- line"),
        (entries(0, "a") + entries(0, "b"), r"line 5 .*two runs"),
        (["H-0\tno score"], "line 1 .*must have a score"),
        ([*entries(0, "a"), "I-0\tmany"], "whole number"),
        ([LOGGING], "--quiet"),
    ],
)
def test_damaged_logs(lines, message):
    with pytest.raises(SpecDecError, match=message):
        read_log(lines)
