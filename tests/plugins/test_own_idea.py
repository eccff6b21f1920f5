"""A researcher's own architecture and rule, as docs/research.md shows them."""

import re
import shlex
import sys

import pytest
import torch
from fairseq.models import register_model, register_model_architecture
from fairseq_tools import (
    CAPTIONS,
    DRAFTER,
    PLUGIN,
    ROOT,
    TINY,
    VERIFIER,
    generate,
    hypotheses,
    run,
    train,
)

import specdec
from specdec import SpecDecError
from specdec.engine.adaptive import AdaptiveLength, Selection

PAGE = (ROOT / "docs" / "research.md").read_text("utf-8")
ONE_UPDATE = [*PLUGIN, *TINY, "--max-update", 1, "--lr", 0, "--disable-validation"]


@pytest.fixture(scope="module")
def plugins(captions_bin):
    """The package as fairseq imports it. fairseq refuses a `--user-dir` that it has not."""
    run("generate", captions_bin, "--path", VERIFIER, *PLUGIN, "--cpu", "--max-len-b", 1)
    return sys.modules["fairseq_plugins"]


@pytest.fixture(scope="module")
def manual(plugins, captions_bin, tmp_path_factory):
    """Runs the page's commands. Gives their folder, and what the last one prints."""
    folder = tmp_path_factory.mktemp("idea")
    (folder / "my_idea").mkdir()
    (folder / "my_idea" / "__init__.py").write_text(re.search(r"```py\n(.*?)```", PAGE, re.S)[1])
    (folder / "distilled").symlink_to(captions_bin)
    (folder / "verifier.pt").symlink_to(VERIFIER)
    commands = re.search(r"```sh\n(.*?)```", PAGE, re.S)[1].replace("\\\n", "").splitlines()
    training, decoding = (shlex.split(command)[1:] for command in commands)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        brief = ["--max-update", 20, "--validate-interval", 20, "--save-interval", 20]
        train(training[0], "mine", *training[1:], *brief)
        return folder, run("generate", *decoding, "--cpu", "--print-step", "--num-workers", 0)


def test_the_manuals_commands_draft_with_the_rule(manual):
    folder, logged = manual[0], hypotheses(manual[1])
    generator = specdec.load(VERIFIER, drafter=folder / "mine" / "checkpoint_best.pt")
    rule = sys.modules["my_idea"].likely_enough
    expected = generator.generate(CAPTIONS, block_size=8, acceptance=rule)
    assert [each.symbols.split() for each in logged] == [each.tokens[:-1] for each in expected]
    assert [each.passes for each in logged] == [each.passes for each in expected]
    assert expected != generator.generate(CAPTIONS, block_size=8)


def test_decoding_runs_the_subclass(manual, tmp_path, either_kernels):
    def passes(drafter):
        results = specdec.load(VERIFIER, drafter=drafter).generate(CAPTIONS[:4], block_size=4)
        return sum(each.passes for each in results), sum(len(each.token_ids) for each in results)

    content = torch.load(trained := manual[0] / "mine" / "checkpoint_best.pt")
    content["model"]["drafter.head.weight"].fill_(torch.nan)
    torch.save(content, tmp_path / "broken.pt")
    (working, tokens), (broken, _) = passes(trained), passes(tmp_path / "broken.pt")
    assert working < broken == tokens


def test_a_class_that_is_not_imported_is_refused(manual, tmp_path):
    content = torch.load(manual[0] / "mine" / "checkpoint_best.pt")
    content["cfg"]["model"].drafter_class = "elsewhere.DeeperHead"
    torch.save(content, tmp_path / "other.pt")
    with pytest.raises(SpecDecError, match=r"elsewhere\.DeeperHead, which is not imported"):
        specdec.load(VERIFIER, drafter=tmp_path / "other.pt")


class Unchanged(specdec.SpecDrafter):
    pass


@pytest.mark.parametrize("block_size", [None, 5])
def test_a_subclass_that_changes_nothing_drafts_the_same(block_size, tmp_path, monkeypatch):
    monkeypatch.setattr(AdaptiveLength, "plan", lambda *_: (8, 0.0))
    monkeypatch.setattr(AdaptiveLength, "cutoff", lambda *_: 0.0)
    monkeypatch.setattr(Selection, "choose", lambda _: 0)
    content = torch.load(DRAFTER)
    content["cfg"]["model"].drafter_class = f"{__name__}.Unchanged"
    torch.save(content, tmp_path / "same.pt")
    stock, own = (
        specdec.load(VERIFIER, drafter=path, device="cpu").generate(CAPTIONS, block_size=block_size)
        for path in (DRAFTER, tmp_path / "same.pt")
    )
    assert [each.accepted_lengths for each in own] == [each.accepted_lengths for each in stock]


def test_an_architecture_of_the_stock_network(plugins, captions_bin, tmp_path):
    @register_model_architecture("spec_drafter", "short_blocks")
    def short_blocks(args):
        args.block_size = 3
        plugins.spec_drafter_small(args)

    register_model_architecture("spec_drafter", "without_a_base")(lambda args: None)
    train(captions_bin, tmp_path, *ONE_UPDATE, "--criterion", "glancing", "--arch", "short_blocks")
    generator = specdec.load(VERIFIER, drafter=tmp_path / "checkpoint_last.pt")
    assert generator.drafter.max_block_size == 3
    with pytest.raises(SpecDecError, match="must end by calling a stock one"):
        train(captions_bin, tmp_path / "bare", *PLUGIN, "--arch", "without_a_base")


def test_a_network_that_is_changed_outside_its_class_is_refused(plugins, captions_bin, tmp_path):
    @register_model("patched")
    class Patched(plugins.FairseqSpecDrafter):
        @classmethod
        def build_model(cls, args, task):
            model = super().build_model(args, task)
            model.drafter.decoder.final_norm = torch.nn.Tanh()
            return model

    register_model_architecture("patched", "patched")(plugins.spec_drafter_small)
    with pytest.raises(SpecDecError, match=r"decoding would not have drafter\.decoder\.final_norm"):
        train(captions_bin, tmp_path, *ONE_UPDATE, "--criterion", "glancing", "--arch", "patched")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--acceptance nowhere:rule", "takes MODULE:FUNCTION"),
        ("--acceptance math:pi", "must be a function"),
        ("--acceptance math:sin --beam 2", "--acceptance is for greedy decoding"),
        ("--acceptance math:sin --sampling", "cannot go with"),
        ("--acceptance math:sin --score-reference", "--acceptance has no use"),
    ],
)
def test_mistakes_with_a_rule(flags, message, captions_bin):
    with pytest.raises(SpecDecError, match=message):
        generate(captions_bin, VERIFIER, *PLUGIN, *flags.split())
