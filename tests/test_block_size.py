import pytest
import torch

from specdec.decoding.block_size import AdaptiveBlockSize


@pytest.mark.parametrize(
    ("frugal", "cpu", "limits"),
    [(True, "AVX2", [5, 11, 5]), (True, "AVX512", [11] * 3), (False, "AVX2", [11] * 3)],
)
def test_a_narrow_cpu_drafts_long_only_after_a_whole_block(frugal, cpu, limits, monkeypatch):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: cpu)
    size, seen = AdaptiveBlockSize(frugal), []
    for kept in (5, 4, 0):
        seen.append(size.limit())
        size.record(drafted=5, kept=kept)
    assert seen == limits


def test_batch_mates_raise_the_bar_only_when_frugal():
    frugal, steady = AdaptiveBlockSize(True), AdaptiveBlockSize(False)
    assert frugal.min_confidence(8) > frugal.min_confidence(1) == steady.min_confidence(8)
