"""How checkpoints are stored, what their settings do, and how they can be broken."""

import json
import logging
import os
import shutil

import pytest
import torch
from reference import Reference, assert_greedy, assert_same_beams
from safetensors.torch import load_file, save_file
from tiny import POSITIONS, SENTENCES, edit_json, save_tiny
from transformers import ByT5Tokenizer

import specdec

TEXT = SENTENCES[1]
WEIGHTS = "model.safetensors"


def first_result(folder, **options):
    return specdec.load(folder, device="cpu").generate([TEXT], **options)[0]


@pytest.mark.parametrize("form", ["sharded", "pickled", "old pickled", "half", "no head"])
def test_the_ways_weights_are_stored(form, own_bart):
    model = Reference(own_bart).model
    (own_bart / WEIGHTS).unlink()
    if form == "sharded":
        model.save_pretrained(own_bart, max_shard_size="40KB")
    elif form == "half":
        model.half().save_pretrained(own_bart)
    elif form == "no head":
        model.model.save_pretrained(own_bart)
    else:
        zipped = form == "pickled"
        path = own_bart / "pytorch_model.bin"
        torch.save(model.state_dict(), path, _use_new_zipfile_serialization=zipped)
    expected = Reference(own_bart).greedy(TEXT, max_new_tokens=12)
    assert_greedy(first_result(own_bart, max_new_tokens=12), expected)


def test_loading_runs_no_pickled_code(own_bart, tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "sprung"),)

    (own_bart / WEIGHTS).unlink()
    torch.save({"weight": Trap()}, own_bart / "pytorch_model.bin")
    with pytest.raises(specdec.SpecDecError, match="damaged"):
        specdec.load(own_bart)
    assert not (tmp_path / "sprung").exists()


def test_a_loaded_model_outlives_its_files(own_bart):
    generator = specdec.load(own_bart, device="cpu")
    before = generator.generate([TEXT])
    (own_bart / WEIGHTS).write_bytes(b"")
    assert generator.generate([TEXT]) == before


@pytest.fixture
def strict_settings(reference):
    said = reference("bart").greedy(TEXT, max_new_tokens=9, min_new_tokens=9).tokens
    return {
        "max_length": 15,
        "min_length": 11,
        "forced_bos_token_id": 0,
        "no_repeat_ngram_size": 2,
        "repetition_penalty": 1.2,
        "bad_words_ids": [said[1:3], [2]],
        "suppress_tokens": [said[4]],
        "begin_suppress_tokens": [said[0]],
    }


@pytest.mark.parametrize("file", ["generation_config.json", "config.json"])
def test_the_checkpoints_settings_apply(file, own_bart, strict_settings, reference):
    if file == "config.json":
        (own_bart / "generation_config.json").unlink()
    edit_json(own_bart / file, **strict_settings)
    results = specdec.load(own_bart, device="cpu").generate(SENTENCES[:8])
    for text, result in zip(SENTENCES, results, strict=False):
        assert_greedy(result, reference("bart").greedy(text, **strict_settings))
        assert 11 <= len(result.token_ids) <= 14


def test_each_setting_can_be_turned_off(own_bart, strict_settings, reference):
    edit_json(own_bart / "generation_config.json", **strict_settings)
    result = first_result(
        own_bart,
        max_new_tokens=20,
        min_new_tokens=0,
        forced_bos_token_id="none",
        forced_eos_token_id="none",
        no_repeat_ngram_size=0,
        repetition_penalty=1,
        bad_words_ids=[],
        suppress_tokens=[],
        begin_suppress_tokens=[],
    )
    expected = reference("bart").greedy(TEXT, max_new_tokens=20, forced_eos_token_id=None)
    assert_greedy(result, expected)


@pytest.mark.parametrize(("name", "limit"), [("bart", POSITIONS), ("t5", 1024)])
def test_no_limit_means_a_generous_one(name, limit, tiny, reference):
    result = first_result(tiny(name), suppress_tokens=[reference(name).tokenizer.eos_token_id])
    assert (len(result.token_ids), result.finish_reason) == (limit, "length")


def test_a_written_out_default_of_20_is_no_limit(own_bart):
    (own_bart / "generation_config.json").unlink()
    edit_json(own_bart / "config.json", max_length=20)
    assert len(first_result(own_bart, suppress_tokens=[2]).token_ids) == POSITIONS


def test_settings_that_are_not_applied_are_named_once(own_bart, caplog):
    settings = {"num_beams": 4, "encoder_no_repeat_ngram_size": 3, "do_sample": False}
    edit_json(own_bart / "generation_config.json", **settings)
    with caplog.at_level(logging.WARNING):
        generator = specdec.load(own_bart, drafter=own_bart, device="cpu")
        generator.generate([TEXT])
        generator.generate([TEXT])
    [message] = caplog.messages
    assert message.endswith("num_beams=4, encoder_no_repeat_ngram_size=3")


def edit_weights(change):
    def damage(folder):
        weights = {key: tensor.clone() for key, tensor in load_file(folder / WEIGHTS).items()}
        change(weights, "model.decoder.layers.1.self_attn.k_proj.weight")
        save_file(weights, folder / WEIGHTS)

    return damage


def remove(*names):
    return lambda folder: [(folder / name).unlink() for name in names]


def overwrite(name, content):
    return lambda folder: (folder / name).write_text(content)


def edit(name, **changes):
    return lambda folder: edit_json(folder / name, **changes)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (remove("config.json"), "no config.json"),
        (remove(WEIGHTS), "has no weights"),
        (remove("vocab.json", "merges.txt"), "tokenizer"),
        (overwrite("vocab.json", "{"), "tokenizer"),
        (overwrite("merges.txt", ""), "merges.txt is empty"),
        (edit("config.json", decoder_layers=2), "more than 2 decoder layers"),
        (overwrite("config.json", "{"), "cannot read .*config.json"),
        (overwrite("config.json", "[]"), "not a JSON object"),
        (overwrite("generation_config.json", ""), "cannot read .*generation_config.json"),
        (overwrite(WEIGHTS, "version https://git-lfs"), "damaged"),
        (lambda folder: os.truncate(folder / WEIGHTS, 100_000), "damaged"),
        (edit("config.json", model_type="gpt2"), "'gpt2'.*BART.*NLLB.*Marian.*mBART.*Pegasus.*T5"),
        (edit("config.json", d_model="wide"), "config.json .* damaged"),
        (edit("config.json", d_model=64), "do not fit its config.json"),
        (edit("config.json", decoder_ffn_dim=-1), "config.json .* damaged"),
        (edit("config.json", decoder_layers=4), "incomplete"),
        (edit("config.json", activation_function="mish"), "activation 'mish'"),
        (edit("config.json", quantization_config={"bits": 4}), "quantised"),
        (edit("generation_config.json", forced_bos_token_id=9999), "setting: forced_bos_token_id"),
        (edit("generation_config.json", max_length="long"), "bad generation setting"),
        (
            edit_weights(lambda weights, key: weights.update({f"{key}_scale": torch.ones(1)})),
            r"has the tensor .*k_proj\.weight_scale, which specdec does not support",
        ),
        (edit_weights(lambda weights, key: weights.pop(key)), "k_proj.weight is missing"),
        (edit_weights(lambda weights, key: weights[key].resize_(4, 4)), "damaged near"),
        (edit_weights(lambda weights, key: weights[key].fill_(torch.nan)), "not numbers"),
    ],
)
def test_a_broken_checkpoint_is_a_one_line_error(damage, message, own_bart):
    damage(own_bart)
    with pytest.raises(specdec.SpecDecError, match=message) as raised:
        first_result(own_bart)
    assert "\n" not in str(raised.value)


def test_a_missing_shard_is_named(own_bart):
    (own_bart / WEIGHTS).unlink()
    index = {"weight_map": {"model.shared.weight": "model-1.safetensors"}}
    (own_bart / f"{WEIGHTS}.index.json").write_text(json.dumps(index))
    with pytest.raises(specdec.SpecDecError, match=r"model-1\.safetensors"):
        specdec.load(own_bart)


def test_a_tokenizer_that_needs_no_files(tmp_path):
    folder = save_tiny("t5-gated", tmp_path, vocab_size=384, tokenizer_class="ByT5Tokenizer")
    (folder / "spiece.model").unlink()
    ByT5Tokenizer().save_pretrained(folder)
    expected = Reference(folder).greedy(TEXT, max_new_tokens=8)
    assert_greedy(first_result(folder, max_new_tokens=8), expected)


def test_a_tied_checkpoint_with_another_output_layer_gets_a_warning(own_bart, caplog):
    tensors = load_file(own_bart / WEIGHTS)
    for factor in (1, 2):
        assert not caplog.records
        head = {"lm_head.weight": factor * tensors["model.shared.weight"]}
        save_file(tensors | head, own_bart / WEIGHTS)
        first_result(own_bart, max_new_tokens=2)
    assert "another lm_head.weight" in caplog.text


def with_tensors(folder, copy, tensors):
    shutil.copytree(folder, copy)
    save_file(load_file(copy / WEIGHTS) | tensors, copy / WEIGHTS)
    return copy


@pytest.mark.parametrize("name", ["marian", "marian-separate"])
def test_a_tied_marian_goes_without_a_stale_output_layer(name, tiny, reference, tmp_path, caplog):
    stale = torch.randn_like(reference(name).model.lm_head.weight)
    folder = with_tensors(tiny(name), tmp_path / "stale", {"lm_head.weight": stale})
    expected = reference(name).greedy(TEXT, max_new_tokens=12)
    assert_greedy(first_result(folder, max_new_tokens=12), expected)
    assert "lm_head" not in caplog.text


def test_an_untied_marian_keeps_its_output_layer(tiny):
    folder = tiny("marian", tie_word_embeddings=False)
    expected = Reference(folder).greedy(TEXT, max_new_tokens=12)
    assert_greedy(first_result(folder, max_new_tokens=12), expected)


@pytest.mark.parametrize(
    ("name", "key"),
    [
        ("t5", "encoder.block.1.layer.0.SelfAttention.relative_attention_bias.weight"),
        ("t5", "encoder.block.0.layer.0.SelfAttention.q.bias"),
        ("bart", "model.encoder.layer_norm.weight"),
        ("bart", "lm_head.bias"),
        ("marian", "model.decoder.layernorm_embedding.weight"),
    ],
)
def test_a_tensor_of_another_design_is_refused(name, key, tiny, tmp_path):
    with pytest.raises(specdec.SpecDecError, match=f"has the tensor {key},"):
        specdec.load(with_tensors(tiny(name), tmp_path / "model", {key: torch.ones(32)}))


@pytest.mark.parametrize(
    ("name", "key"),
    [
        ("t5", "decoder.block.0.layer.1.EncDecAttention.relative_attention_bias.weight"),
        ("t5", "v_head.summary.weight"),
        ("bart", "model.encoder.version"),
        ("fsmt", "model.decoder.embed_positions._float_tensor"),
        ("m2m100", "model.encoder.embed_positions.weights"),
    ],
)
def test_the_buffers_of_published_checkpoints_change_nothing(name, key, tiny, tmp_path):
    folder = with_tensors(tiny(name), tmp_path / "model", {key: torch.ones(32)})
    assert first_result(folder, max_new_tokens=4) == first_result(tiny(name), max_new_tokens=4)


@pytest.mark.parametrize("setting", [{}, {"repetition_penalty": 1.5}])
def test_renormalize_logits_under_beam_search(setting, own_bart, either_kernels):
    options = {"no_repeat_ngram_size": 1, "max_new_tokens": 16, **setting}
    plain = Reference(own_bart).beams(TEXT, 4, **options)
    edit_json(own_bart / "generation_config.json", renormalize_logits=True)
    expected = Reference(own_bart).beams(TEXT, 4, **options)
    assert [tokens for tokens, _ in expected] != [tokens for tokens, _ in plain]
    generator = specdec.load(own_bart, device="cpu")
    assert_same_beams(generator.generate([TEXT], beam=4, nbest=4, **options), expected)
