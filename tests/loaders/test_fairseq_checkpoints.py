"""fairseq checkpoints in our own model: architectures, old formats, text files and damage."""

import io
import json
import os
import shutil
import subprocess
import sys
from argparse import Namespace

import fairseq.data
import numpy as np
import pytest
import torch
from fairseq import meters
from fairseq_tools import (
    CAPTIONS,
    DRAFTER,
    PIECES,
    PLUGIN,
    SHIPPED,
    VERIFIER,
    assert_same,
    binarize,
    generate,
    hypotheses,
    in_pieces,
    random_model,
    run,
)
from omegaconf import OmegaConf
from sacremoses import MosesTokenizer
from subword_nmt.apply_bpe import BPE
from subword_nmt.learn_bpe import learn_bpe
from tiny import DATA

import specdec
from specdec import SpecDecError
from specdec.loaders.fairseq.data_bin import Dictionary

SHORT = ["--max-len-b", 11]
GERMAN = (DATA / "captions.de").read_text("utf-8").splitlines()


@pytest.fixture(scope="module")
def words(tmp_path_factory):
    """A data-bin of whole words, with a dictionary for each language."""
    return binarize(tmp_path_factory.mktemp("words"), {"en": CAPTIONS, "de": GERMAN})


@pytest.fixture(scope="module")
def plain_model(words, tmp_path_factory):
    return random_model(words, tmp_path_factory.mktemp("plain"), "--arch", "transformer")


def outputs(path, texts=CAPTIONS, **settings):
    return specdec.load(path, device="cpu", **settings).generate(texts, max_new_tokens=12)


def assert_results_equal(results, expected):
    assert [result.text for result in results] == [each.text for each in expected]
    for result, each in zip(results, expected, strict=True):
        assert result.log_probs == pytest.approx(each.positional_scores, abs=1.7e-4)


@pytest.mark.parametrize(
    "flags",
    [
        "transformer",
        "transformer_wmt_en_de_big_t2t --share-decoder-input-output-embed",
        "transformer --encoder-normalize-before --decoder-learned-pos --no-scale-embedding "
        "--max-source-positions 40 --max-target-positions 30 --decoder-attention-heads 4",
        "transformer --decoder-normalize-before --no-decoder-final-norm --layernorm-embedding "
        "--activation-fn gelu_accurate --no-token-positional-embeddings",
        "bart_base --share-all-embeddings",
    ],
)
def test_architectures(flags, words, captions_bin, tmp_path):
    data = captions_bin if "bart" in flags else words
    model = random_model(data, tmp_path, "--arch", *flags.split())
    expected = generate(data, model, *SHORT)
    assert_same(generate(data, model, *SHORT, *PLUGIN), expected)
    texts = in_pieces(CAPTIONS) if "bart" in flags else CAPTIONS
    assert_results_equal(outputs(model, texts, bpe_model="none"), expected)


def test_the_command_needs_no_fairseq_and_no_flags():
    # Nor the two imports that would double its start-up.
    script = """import sys
sys.modules.update(dict.fromkeys(["fairseq", "transformers", "torch._dynamo"]))
from specdec.cli.main import main
main()"""
    command = [sys.executable, "-c", script, "generate", VERIFIER, "--drafter", DRAFTER]
    done = subprocess.run(command, input="\n".join(CAPTIONS), capture_output=True, text=True)
    expected = generate(SHIPPED, VERIFIER, "--remove-bpe=sentencepiece")
    assert done.stdout.splitlines() == [each.text for each in expected], done.stderr


def old_weights(weights):
    """As fairseq 0.6 named them."""
    old = {}
    for key, tensor in weights.items():
        if "q_proj" in key:
            parts = [weights[key.replace("q_proj", f"{part}_proj")] for part in "qkv"]
            old[key.replace("q_proj.", "in_proj_")] = torch.cat(parts)
        elif "k_proj" not in key and "v_proj" not in key:
            if key.startswith("encoder"):
                key = key.replace("self_attn_layer_norm", "layer_norms.0")
                key = key.replace("final_layer_norm", "layer_norms.1")
            old[key.replace("output_projection.weight", "embed_out")] = tensor
    return old


def test_an_old_checkpoint_with_meters_and_stale_paths(plain_model, words, tmp_path, monkeypatch):
    content = torch.load(plain_model)
    args = Namespace(**vars(content["cfg"]["model"]))
    args.data, args.source_lang, args.target_lang = ["/gone/data-bin"], "en", "de"
    args.bpe_codes, args.lr = "/gone/codes", 0.1
    del args.activation_fn, args.no_scale_embedding, args.max_source_positions
    train_meters = {"loss": meters.AverageMeter(), "wps": meters.TimeMeter()}
    train_meters["loss"].update(np.float64(2.5))
    for meter in train_meters.values():
        monkeypatch.setattr(type(meter), "__module__", "fairseq.meters")
    old = {
        "args": args,
        "model": old_weights(content["model"]),
        "optimizer_history": content["optimizer_history"],
        "extra_state": {"train_meters": train_meters, "order": np.arange(3)},
    }
    torch.save(old, tmp_path / "model.pt", _use_new_zipfile_serialization=False)
    for dictionary in words.glob("dict.*"):
        shutil.copy(dictionary, tmp_path)

    expected = generate(words, plain_model, *SHORT)
    assert_same(generate(words, tmp_path / "model.pt", *SHORT, *PLUGIN), expected)
    assert_results_equal(outputs(tmp_path / "model.pt"), expected)
    # Here fairseq is not imported, so its meters are not known.
    command = [sys.executable, "-m", "specdec", "generate", tmp_path / "model.pt"]
    command += ["--max-new-tokens", "12"]
    done = subprocess.run(command, input=CAPTIONS[0], capture_output=True, text=True)
    assert done.stdout == expected[0].text + "\n", done.stderr


def changed(model, folder, change):
    content = torch.load(model)
    change(content)
    torch.save(content, folder / "changed.pt")
    return folder / "changed.pt"


def test_settings_stored_as_omegaconf_objects(plain_model, words, tmp_path):
    def nest(content):
        stack = {"attention_heads": 2, "normalize_before": False}
        model = {"_name": "transformer", "encoder": stack, "decoder": stack}
        content["cfg"] = OmegaConf.create({"model": model, "task": {"data": str(words)}})

    assert outputs(changed(plain_model, tmp_path, nest)) == outputs(plain_model)


def test_loading_runs_no_pickled_code(plain_model, words, tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.makedirs, (str(tmp_path / "made"),)

    path = changed(plain_model, tmp_path, lambda content: content.update(extra=MakesAFolder()))
    with pytest.raises(SpecDecError, match=r"would run os\.makedirs"):
        specdec.load(path)
    with pytest.raises(SpecDecError, match=r"would run os\.makedirs"):
        specdec.load(plain_model, drafter=path)
    with pytest.raises(Exception, match="Weights only load failed"):
        generate(words, path)
    assert not (tmp_path / "made").exists()


def setting(name, value):
    return lambda content: setattr(content["cfg"]["model"], name, value)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (setting("arch", "lstm"), "architecture 'lstm'"),
        (setting("task", "translation_multi_simple_epoch"), "multilingual"),
        (setting("cross_self_attention", True), "cross_self_attention"),
        (setting("activation_fn", "tanh"), "activation tanh"),
        (setting("decoder_attention_heads", 3), "cannot have 3 heads"),
        (setting("data", "/gone"), "source_dict"),
        (lambda c: c["model"].update({"decoder.project_out_dim.weight": torch.eye(2)}), "project"),
        *(
            (lambda c, key=key: c["model"].update({key: torch.eye(2)}), f"has the tensor {key},")
            for key in (
                "decoder.copy_attn.weight",
                "decoder.output_projection.bias",
                "encoder.layers.0.encoder_attn.q_proj.weight",
            )
        ),
        (lambda c: c["model"].pop("decoder.layers.1.fc2.bias"), "fc2.bias is missing"),
        (lambda c: c["model"].update({"encoder.layers.1.fc2.bias": torch.eye(2)}), "damaged"),
        (lambda c: c.pop("cfg"), "not a fairseq checkpoint"),
    ],
)
def test_unsupported_and_damaged_checkpoints(change, message, plain_model, tmp_path):
    with pytest.raises(SpecDecError, match=message):
        specdec.load(changed(plain_model, tmp_path, change))


@pytest.mark.parametrize("kept", [0, 3, 5000])
def test_a_file_that_was_cut_short(kept, tmp_path):
    (tmp_path / "model.pt").write_bytes(VERIFIER.read_bytes()[:kept])
    with pytest.raises(SpecDecError, match=r"model\.pt"):
        specdec.load(tmp_path / "model.pt")


def test_loaded_models_outlive_their_files(command, tmp_path):
    """fairseq-train writes over checkpoint_best.pt in place."""
    folder = shutil.copytree(SHIPPED, tmp_path / "pair")
    for path in (VERIFIER, DRAFTER):  # in float32, which loading has no need to convert
        assert command("average", path, "-o", folder / path.name)[0] == 0
    generator = specdec.load(folder / VERIFIER.name, drafter=folder / DRAFTER.name, device="cpu")
    before = generator.generate(CAPTIONS[:2])
    for path in folder.glob("*.pt"):
        with path.open("r+b") as file:
            file.write(bytes(path.stat().st_size))
    assert generator.generate(CAPTIONS[:2]) == before


def test_files_named_by_flags(tmp_path, command):
    model = shutil.copy(VERIFIER, tmp_path)
    flags = ["generate", model, "-i", DATA / "captions.en"]
    assert "--source-dict" in command(*flags)[2]
    flags += ["--source-dict", shutil.copy(SHIPPED / "dict.en.txt", tmp_path / "symbols")]
    assert "needs its sentencepiece model" in command(*flags)[2]
    assert (
        "cannot read the subword model" in command(*flags, "--bpe-model", DATA / "article.txt")[2]
    )
    named = command(*flags, "--bpe-model", shutil.copy(PIECES, tmp_path / "pieces"))
    assert named[:2] == command("generate", VERIFIER, "-i", DATA / "captions.en")[:2]
    assert named[0] == 0


def test_mistakes(words, tiny, tmp_path):
    lines = (SHIPPED / "dict.en.txt").read_text("utf-8").splitlines(keepends=True)
    (tmp_path / "reordered").write_text("".join(lines[::-1]), "utf-8")
    for model, settings, message in [
        (DRAFTER, {"drafter": VERIFIER}, "is a Spec-Drafter, which cannot verify"),
        (VERIFIER, {"source_dict": words / "dict.en.txt"}, "trained with another dictionary"),
        (VERIFIER, {"source_dict": tmp_path / "reordered", "drafter": DRAFTER}, "another vocab"),
        (VERIFIER, {"source_dict": DATA / "captions.en"}, "not a fairseq dictionary: line 1"),
        (VERIFIER, {"drafter": tiny("bart")}, "another vocabulary"),
        (tiny("bart"), {"drafter": DRAFTER}, "another vocabulary"),
        (tiny("bart"), {"bpe_model": "none"}, "bpe_model is for fairseq checkpoints"),
    ]:
        with pytest.raises(SpecDecError, match=message):
            specdec.load(model, **settings)
    with pytest.raises(SpecDecError, match=r"no language 'fr'.* translates en to de"):
        specdec.load(VERIFIER).generate(["a"], target_lang="fr")


def test_copy_goes_by_symbols_where_the_dictionaries_differ(tmp_path):
    """The shipped model, with its source tokens numbered backwards."""

    def renumber(content):
        table = content["model"]["encoder.embed_tokens.weight"]
        content["model"]["encoder.embed_tokens.weight"] = torch.cat([table[:4], table[4:].flip(0)])

    lines = (SHIPPED / "dict.en.txt").read_text("utf-8").splitlines(keepends=True)
    (tmp_path / "source").write_text("".join(lines[::-1]), "utf-8")
    files = {"source_dict": tmp_path / "source", "target_dict": SHIPPED / "dict.de.txt"}
    renumbered = specdec.load(changed(VERIFIER, tmp_path, renumber), bpe_model=PIECES, **files)
    texts = ["A man in a T-Shirt.", "A Baseball-Team in New York."]
    results = renumbered.generate(texts, block_size=4)
    assert results == specdec.load(VERIFIER).generate(texts, block_size=4)
    assert sum(r.passes for r in results) < sum(len(r.token_ids) for r in results)


def test_a_dictionary_is_read_as_fairseq_reads_it(tmp_path):
    text = "\ufeffa 3\n\ufeff 2\na 2\nb\u2028c d 1\na 1 #fairseq:overwrite\n"
    (tmp_path / "dict.txt").write_text(text, "utf-8")
    ours = Dictionary.read(tmp_path / "dict.txt")
    theirs = fairseq.data.Dictionary.load(str(tmp_path / "dict.txt"))
    assert (ours.symbols, ours.ids) == (theirs.symbols, theirs.indices)


def test_a_long_source_is_truncated_and_keeps_its_eos():
    generator = specdec.load(VERIFIER, drafter=DRAFTER)
    cut, whole = generator.generate(
        ["A dog runs. Two men sing.", "A dog runs."], max_source_tokens=5
    )
    assert (cut.source_truncated, whole.source_truncated) == (True, False)
    assert cut.token_ids == whole.token_ids


@pytest.mark.parametrize(("tool", "splits_dashes"), [("subword-nmt", True), ("fastBPE", False)])
def test_moses_and_subword_nmt(tool, splits_dashes, tmp_path):
    texts = [*CAPTIONS, 'The well-known "Smith & Sons" isn\'t open.']
    texts += ["A-B C-D E-F G-H I-J K-L"]  # makes `@-@` frequent enough to be one symbol
    tokenized = [MosesTokenizer("en").tokenize(text, splits_dashes, True) for text in texts]
    codes = io.StringIO()
    learn_bpe(io.StringIO("\n".join(tokenized)), codes, 60)
    (tmp_path / "merges").write_text(codes.getvalue())
    split = [BPE(codes).process_line(line) for line in tokenized]
    data = binarize(tmp_path, {"en": split, "fr": split}, "--joined-dictionary")
    model = random_model(data, tmp_path, "--arch", "transformer", "-s", "en", "-t", "fr")
    counted = "".join(f"{line} 9\n" for line in codes.getvalue().splitlines()[1:])
    (tmp_path / "bpecodes").write_text(counted if tool == "fastBPE" else codes.getvalue())

    (tmp_path / "input").write_text("\n".join(texts))
    flags = ["--tokenizer", "moses", "-s", "en", "-t", "fr", "--input", tmp_path / "input"]
    flags += ["--bpe", "subword_nmt", "--bpe-codes", tmp_path / "merges", "--beam", 1, "--cpu"]
    flags += [] if splits_dashes else ["--moses-no-dash-splits"]
    expected = hypotheses(run("interactive", data, "--path", model, *flags, *SHORT))
    assert_results_equal(outputs(model, texts), expected)
    assert outputs(model, texts, tokenizer="none") != outputs(model, texts)


def test_bench_takes_a_fairseq_checkpoint(command):
    flags = ["bench", VERIFIER, "-i", DATA / "captions.en", "--limit", 3, "--drafter", DRAFTER]
    assert "only ctranslate2" in command(*flags, "--peers", "transformers")[2]
    plain, drafted = json.loads(command(*flags, "--json", "-")[1])["systems"]
    assert drafted["tokens"] == plain["tokens"]
    assert drafted["tokens_per_pass"] > 2
