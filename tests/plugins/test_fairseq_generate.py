"""`--task specdec` against stock fairseq-generate and fairseq-interactive."""

import math
import re
import shlex
import subprocess
import sys
from dataclasses import fields
from functools import cache
from itertools import pairwise
from pathlib import Path

import pytest
import torch
from fairseq import checkpoint_utils, options, tasks
from fairseq.dataclass.configs import GenerationConfig
from fairseq.dataclass.utils import convert_namespace_to_omegaconf
from fairseq_tools import (
    BIDIRECTIONAL,
    CAPTIONS,
    DRAFTER,
    PIECES,
    PLUGIN,
    ROOT,
    SHIPPED,
    VERIFIER,
    assert_same,
    binarize,
    generate,
    hypotheses,
    in_pieces,
    random_model,
    run,
    tokens_per_pass,
)
from tiny import DATA
from torch.multiprocessing.reductions import StorageWeakRef

import specdec
from specdec import SpecDecError
from specdec.drafters.independent.checkpoint import SpecDrafterCheckpoint
from specdec.loaders.fairseq.data_bin import EOS, Dictionary
from specdec.loaders.fairseq.stored import StoredModel
from specdec.model.backend import Backend

DRAFTED = [*PLUGIN, "--drafter", DRAFTER, "--print-step"]


@cache
def stock(*flags):
    return generate(SHIPPED, VERIFIER, *flags)


@pytest.mark.parametrize(
    "flags",
    [
        "--max-len-b 7",
        "--max-len-a 0.5 --max-len-b 1 --batch-size 5",
        "--min-len 22 --max-len-b 26",
        "--unkpen -13 --max-len-b 20",
        "--lenpen 2.5",
        "--unnormalized",
        "--prefix-size 12",
        "--min-len 40 --max-len-b 44 --no-repeat-ngram-size 2",
    ],
)
def test_each_option_gives_stock_output_and_scores(flags):
    expected = stock(*flags.split())
    assert_same(generate(SHIPPED, VERIFIER, *DRAFTED, *flags.split()), expected)
    # Or the comparison would say nothing about the option.
    assert [h.score for h in expected] != pytest.approx([h.score for h in stock()], abs=0.01)


@pytest.mark.parametrize(
    "flags",
    [
        "",
        "--max-len-b 9 --batch-size 5",
        "--min-len 30 --max-len-b 33 --no-repeat-ngram-size 2",
        "--unkpen -11 --max-len-b 20",
        "--lenpen 2.5",
        "--unnormalized",
        "--prefix-size 4 --lenpen 0.6",
        "--prefix-size 12",
    ],
)
def test_beam_search_gives_stock_nbest_lists_and_scores(flags):
    flags = ["--beam", 5, "--nbest", 5, *flags.split()]
    ours = generate(SHIPPED, VERIFIER, *DRAFTED, "--block-size", 4, *flags)
    assert len(ours) == 5 * len(CAPTIONS)
    assert_same(ours, stock(*flags))


def test_beam_search_repeats_no_output_where_there_is_only_one():
    flags = ["--beam", 3, "--nbest", 3, "--prefix-size", 4, "--max-len-b", 4]
    assert_same(generate(SHIPPED, VERIFIER, *PLUGIN, *flags), stock(*flags))


def test_the_default_beam_needs_no_flags():
    flags = [SHIPPED, "--path", VERIFIER, "--cpu", "--num-workers", 0]
    ours, theirs = (hypotheses(run("generate", *flags, *more)) for more in (PLUGIN, []))
    assert_same(ours, theirs)
    assert [each.text for each in ours] != [each.text for each in stock()]


@pytest.mark.parametrize("models", [VERIFIER, f"{VERIFIER}:{VERIFIER}"])
def test_references_get_stock_scores(models):
    ours = generate(SHIPPED, models, *PLUGIN, "--score-reference", "--print-step")
    assert_same(ours, generate(SHIPPED, models, "--score-reference"))
    assert {each.passes for each in ours} == {1}


@pytest.mark.parametrize("size", [1, 3, 8])
def test_the_drafter_alone_keeps_its_blocks_whole(size):
    flags = [*PLUGIN, "--block-size", size, "--print-step", "--max-len-b", 30, "--batch-size", 5]
    ours = generate(SHIPPED, DRAFTER, *flags)
    model = SpecDrafterCheckpoint(StoredModel.read(DRAFTER)).load_model(Backend.choose("cpu"))
    dictionary = Dictionary.read(SHIPPED / "dict.de.txt")
    for line, hypothesis in zip(in_pieces(CAPTIONS), ours, strict=True):
        source = [*(dictionary.ids[piece] for piece in line.split()), EOS]
        encoded, output = model.encode(torch.tensor(source), [len(source)]), []
        while EOS not in output and len(output) < 30:
            tokens = torch.tensor(output + [-1] * 8)
            states = model.decode(encoded, tokens, tokens < 0, [len(tokens)])
            output += model.output(states[-8:]).argmax(dim=1)[:size].tolist()
        output = output[: [*output[:30], EOS].index(EOS)]
        assert hypothesis.symbols.split() == [dictionary.symbols[token] for token in output]
        assert hypothesis.passes == math.ceil((len(output) + 1) / size)


def test_the_drafter_alone_follows_the_logit_rules():
    ours = generate(SHIPPED, DRAFTER, *PLUGIN, "--min-len", 27, "--max-len-b", 27)
    assert {len(each.symbols.split()) for each in ours} == {27}


def test_stock_fairseq_blocks_repeated_ngrams():
    def repeats(hypothesis):
        symbols = hypothesis.symbols.split()
        return len(set(pairwise(symbols))) < len(symbols) - 1

    long = ("--min-len", "40", "--max-len-b", "44")
    assert any(map(repeats, stock(*long)))
    assert not any(map(repeats, stock(*long, "--no-repeat-ngram-size", "2")))


@pytest.mark.parametrize(
    ("drafter", "least_yield"),
    [
        ([], 1),
        (["--drafter", "none"], 1),
        (["--drafter", VERIFIER, "--block-size", 4], 4),
        (["--drafter", DRAFTER, "--block-size", 8, "--batch-size", 1], 2.5),
        (["--drafter", DRAFTER, "--block-size", 1, "--batch-size", 5], 1.7),
    ],
)
def test_every_drafter_at_any_batch_size(drafter, least_yield):
    ours = generate(SHIPPED, VERIFIER, *PLUGIN, "--print-step", *drafter)
    assert_same(ours, stock())
    assert tokens_per_pass(ours) >= least_yield


def test_relaxed_acceptance_keeps_more():
    flags = [*PLUGIN, "--drafter", BIDIRECTIONAL, "--print-step", "--block-size", 8]
    strict, at_zero, relaxed = (
        generate(SHIPPED, VERIFIER, *flags, *rule)
        for rule in ([], ["--beta", 5, "--tau", 0], ["--beta", 5, "--tau", 6])
    )
    assert_same(at_zero, strict)
    assert tokens_per_pass(relaxed) > tokens_per_pass(strict)


@pytest.mark.parametrize("beams", [1, 3])
def test_interactive(beams, tmp_path):
    (tmp_path / "input").write_text((DATA / "captions.en").read_text() + "\n<pad> </s> \u2603\n")
    flags = [SHIPPED, "--path", VERIFIER, "--cpu", "--input", tmp_path / "input"]
    flags += ["--beam", beams, "--nbest", beams]
    flags += ["--bpe", "sentencepiece", "--sentencepiece-model", PIECES]
    flags += ["--buffer-size", 6, "--batch-size", 4]
    ours, theirs = (hypotheses(run("interactive", *flags, *more)) for more in (DRAFTED, []))
    assert len(ours) == 14 * beams
    assert_same(ours, theirs)
    assert all(each.passes for each in ours)


def test_interactive_prints_each_lines_own_passes():
    flags = [SHIPPED, "--path", VERIFIER, "--beam", 1, "--cpu", "--input", DATA / "captions.en"]
    flags += ["--bpe", "sentencepiece", "--sentencepiece-model", PIECES, *PLUGIN]
    flags += ["--buffer-size", 5, "--batch-size", 3, "--drafter", "none"]
    ours = hypotheses(run("interactive", *flags, "--print-step"))
    assert [each.passes for each in ours] == [len(each.positional_scores) for each in ours]
    assert not any(each.passes for each in hypotheses(run("interactive", *flags)))
    with pytest.raises(SpecDecError, match="needs fairseq-generate"):
        run("interactive", *flags[:-2], "--score-reference")


def samples(command, *flags):
    """Each source's samples, as their text and score in base 2."""
    usual = [SHIPPED, "--path", VERIFIER, "--cpu", "--num-workers", 0, "--sampling"]
    found = re.findall(r"^D-(\d+)\t(.*)\t(.*)$", run(command, *usual, *flags), re.MULTILINE)
    return [
        [(text, float(score)) for number, score, text in found if int(number) == wanted]
        for wanted in range(len({number for number, _, _ in found}))
    ]


def test_sampling_gives_the_samples_of_specdec_generate():
    flags = [*PLUGIN, "--drafter", VERIFIER, "--beam", 3, "--nbest", 3, "--batch-size", 5]
    flags += ["--temperature", 1.2, "--sampling-topk", 9, "--sampling-topp", 0.9, "--seed", 4]
    ours = samples("generate", *flags, "--remove-bpe=sentencepiece")
    results = specdec.load(VERIFIER, drafter=VERIFIER, device="cpu").generate(
        CAPTIONS, sample=True, num_samples=3, temperature=1.2, top_k=9, top_p=0.9, seed=4
    )
    for number, group in enumerate(ours):
        texts, scores = zip(*group, strict=True)
        assert sorted(texts) == sorted(result.text for result in results[3 * number :][:3])
        assert list(scores) == sorted(scores, reverse=True)
    assert len({result.text for result in results}) > 2 * len(ours) == 2 * len(CAPTIONS)


def test_a_sample_has_stock_fairseqs_scores():
    flags = ["--sampling", "--sampling-topk", 1, "--temperature", 2, "--unkpen", -6]
    flags += ["--max-len-b", 20]
    expected = stock(*flags)
    assert_same(generate(SHIPPED, VERIFIER, *DRAFTED, *flags), expected)
    assert any("<unk>" in each.symbols for each in expected)


def test_interactive_sampling_tells_equal_lines_apart_in_any_batch(tmp_path):
    (tmp_path / "input").write_text("\n".join(CAPTIONS[:2] * 2))
    flags = [*PLUGIN, "--beam", 1, "--input", tmp_path / "input", "--temperature", 1.5]
    flags += ["--bpe", "sentencepiece", "--sentencepiece-model", PIECES, "--buffer-size", 4]
    alone, together = (
        [text for [(text, _)] in samples("interactive", *flags, "--batch-size", size)]
        for size in (1, 4)
    )
    assert alone == together
    assert len(set(alone)) == 4


def test_float16_is_honoured(tmp_path):
    # The shipped weights are 16-bit values already, so rounding them would change nothing.
    content = torch.load(VERIFIER, weights_only=False)
    weights = content["model"]
    weights |= {name: 1.0003 * each.float() for name, each in weights.items() if each.dim() == 2}
    torch.save(content, path := tmp_path / "verifier.pt")
    half = generate(SHIPPED, path, *DRAFTED, "--fp16", "--max-len-b", 3)
    full = generate(SHIPPED, path, *DRAFTED, "--max-len-b", 3)
    gaps = [
        abs(a.positional_scores[0] - b.positional_scores[0])
        for a, b in zip(half, full, strict=True)
    ]
    assert 1e-4 < max(gaps) < 0.05


def test_the_readme_example_runs_as_written(command, tmp_path):
    [line] = re.findall(
        r"^\$ (fairseq-generate (?:.*\\\n)*.*)", (ROOT / "README.md").read_text(), re.M
    )
    program, *arguments = shlex.split(line.replace("\\\n", ""))
    executable = Path(sys.executable).with_name(program)
    done = subprocess.run([executable, *arguments], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert (
        hypotheses(done.stdout)[3].text == "Drei Frauen sitzen an einem Tisch und trinken Kaffee."
    )
    assert "Generate test with beam=1: BLEU" in done.stdout
    assert "tokens per pass, strict acceptance" in done.stdout + done.stderr

    (tmp_path / "log").write_text(done.stdout)
    code, table, _ = command("score", "-i", tmp_path / "log", "-r", DATA / "captions.de")
    assert code == 0
    assert float(table.split()[1]) > 40


def test_a_mistake_is_one_line_and_exit_code_2():
    arguments = [Path(sys.executable).with_name("fairseq-generate"), SHIPPED, "--path", VERIFIER]
    done = subprocess.run([*arguments, *PLUGIN, "--beta=3"], capture_output=True, text=True)
    assert done.returncode == 2
    assert "Traceback" not in done.stderr
    assert done.stderr.splitlines()[-1].endswith("--beam is 5: pass --beam 1")


@pytest.mark.parametrize(
    ("model", "flags", "message"),
    [
        (DRAFTER, ["--drafter", VERIFIER], "--path is a Spec-Drafter, which cannot verify"),
        (DRAFTER, ["--beam", 5], "pass it as --drafter.*alone"),
        (DRAFTER, ["--beta", 5], "--beta needs a verifier"),
        (DRAFTER, ["--block-size", 9], "more than the 8 tokens"),
        (DRAFTER, ["--score-reference"], "needs a verifier"),
        (VERIFIER, ["--score-reference", "--drafter", DRAFTER], "--drafter has no use"),
        (VERIFIER, ["--score-reference", "--lenpen", 2], "--lenpen has no use"),
        (VERIFIER, ["--beam", 2, "--nbest", 3], "--nbest 3 is more than --beam 2"),
        (VERIFIER, ["--print-alignment", "hard"], "--print-alignment.*--task translation"),
        (VERIFIER, ["--drafter", DRAFTER, "--block-size", 9], "more than the 8 tokens"),
        (VERIFIER, ["--drafter", "absent.pt"], "no such file"),
        (VERIFIER, ["--tau", 1], "--tau needs --beta"),
        (VERIFIER, ["--min-len", 9, "--max-len-b", 8], "--min-len 9 is not within"),
        (VERIFIER, ["--no-repeat-ngram-size", 1], "would ban EOS"),
        (VERIFIER, ["--num-shards", 2], "--distributed-world-size"),
        (VERIFIER, ["--temperature", 2], "without --sampling"),
        (VERIFIER, ["--lenience", 0.5], "--lenience needs --sampling"),
        (VERIFIER, ["--sampling", "--beta", 2], "cannot go with --sampling"),
        (VERIFIER, ["--sampling", "--sampling-topp", 2], "--sampling-topp must be"),
        (VERIFIER, ["--sampling", "--temperature", 0], "above 0"),
        (f"{VERIFIER}:{VERIFIER}", [], "ensemble.*--task translation"),
    ],
)
def test_mistakes(model, flags, message):
    from fairseq_plugins import fairseq_flag

    with pytest.raises(SpecDecError) as raised:
        generate(SHIPPED, model, *PLUGIN, *flags)
    assert re.search(message, raised.value.worded(fairseq_flag))


def test_no_generation_option_is_ignored():
    from fairseq_plugins.flags import check_generation_flags

    compared_with_stock = {"max_len_a", "max_len_b", "min_len", "lenpen", "unnormalized", "unkpen"}
    compared_with_stock |= {"prefix_size", "no_repeat_ngram_size", "print_step", "beam", "sampling"}
    compared_with_stock |= {"nbest", "score_reference"}
    same_anyway = {"_name", "no_beamable_mm", "no_early_stop", "no_seed_provided", "sacrebleu"}
    for name in {f.name for f in fields(GenerationConfig)} - compared_with_stock - same_anyway:
        with pytest.raises(SpecDecError, match=f"--{name.replace('_', '-')}[: ].*translation"):
            check_generation_flags(GenerationConfig(beam=1, **{name: 7}))


def test_the_weights_are_held_once():
    flags = [SHIPPED, *PLUGIN, "--beam", 3]
    args = options.parse_args_and_arch(options.get_generation_parser(), list(map(str, flags)))
    cfg = convert_namespace_to_omegaconf(args)
    task = tasks.setup_task(cfg.task)
    models, _ = checkpoint_utils.load_model_ensemble([str(VERIFIER)], task=task)
    original = StorageWeakRef(models[0].decoder.layers[0].fc1.weight.untyped_storage())
    first, second = (task.build_generator(models, cfg.generation) for _ in range(2))
    assert original.expired()
    sample = {"net_input": {"src_tokens": torch.tensor([[9, 20, 2]])}}
    assert len(first.generate(models, sample)[0]) == 3  # as in fairseq, whatever --nbest is
    assert (
        first.generate(models, sample)[0][0]["score"]
        == second.generate(models, sample)[0][0]["score"]
    )


def test_mismatched_dictionaries(tmp_path):
    (tmp_path / "apart").mkdir()
    texts = {"en": ["a b"], "de": ["c d"]}
    with pytest.raises(SpecDecError, match="requires a joined dictionary"):
        generate(binarize(tmp_path / "apart", texts), VERIFIER, *PLUGIN)
    other = binarize(tmp_path, texts, "--joined-dictionary")
    with pytest.raises(SpecDecError, match="trained with another dictionary"):
        generate(other, VERIFIER, *PLUGIN)
    with pytest.raises(SpecDecError, match="another vocabulary"):
        generate(other, random_model(other, tmp_path, "--arch", "transformer"), *DRAFTED)
