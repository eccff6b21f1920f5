"""LoRA adapters against transformers with peft."""

import shutil

import peft
import pytest
import torch
from reference import Reference, assert_greedy
from safetensors.torch import load_file, save_file
from tiny import SENTENCES, edit_json

import specdec

TEXTS = SENTENCES[:4]


def adapted(base, folder, **settings):
    """A reference that runs with a random adapter, unmerged. The adapter is saved in `folder`."""
    reference = Reference(base)
    model = peft.get_peft_model(reference.model, peft.LoraConfig(r=4, **settings))
    torch.manual_seed(0)
    for weight in (each for each in model.parameters() if each.requires_grad):
        weight.data += 0.1 * torch.randn_like(weight)
    model.save_pretrained(folder)
    reference.model = model.eval()
    return reference


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("t5", {}),
        ("t5-gated", {"target_modules": "all-linear", "use_rslora": True}),
        ("bart", {"bias": "all", "rank_pattern": {"q_proj": 2}, "alpha_pattern": {"v_proj": 3}}),
        ("bart", {"modules_to_save": ["layernorm_embedding"]}),
    ],
)
@pytest.mark.parametrize("beside_its_base", [False, True])
def test_an_adapter_gives_pefts_output(name, settings, beside_its_base, tiny, reference, tmp_path):
    theirs = adapted(tiny(name), tmp_path, **settings)
    if beside_its_base:
        shutil.copytree(tiny(name), tmp_path, dirs_exist_ok=True)
        edit_json(tmp_path / "adapter_config.json", base_model_name_or_path="/moved/away")
    results = specdec.load(tmp_path, device="cpu").generate(TEXTS, max_new_tokens=12)
    for text, result in zip(TEXTS, results, strict=True):
        assert_greedy(result, theirs.greedy(text, max_new_tokens=12))
    without = [reference(name).greedy(text, max_new_tokens=12).tokens for text in TEXTS]
    assert [result.token_ids for result in results] != without


@pytest.mark.parametrize(
    ("settings", "edits", "message"),
    [
        ({"use_dora": True}, {}, "sets use_dora.*merge_and_unload"),
        ({"kasa_config": peft.KasaConfig()}, {}, "sets kasa_config"),
        ({"kasa_config": peft.KasaConfig()}, {"kasa_config": None}, "has the tensor .*lora_diag"),
        ({"target_modules": ["lm_head"]}, {}, "the output layer"),
        ({}, {"peft_type": "IA3"}, "IA3, not LoRA"),
        ({}, {"init_lora_weights": "pissa"}, "started by pissa"),
        ({}, {"base_model_name_or_path": "/moved/away"}, "is an adapter.*moved/away"),
        ({}, {"lora_alpha": None}, "adapter_config.json .* is damaged"),
    ],
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_what_cannot_be_merged_is_refused(settings, edits, message, tiny, tmp_path):
    adapted(tiny("t5"), tmp_path, **settings)
    edit_json(tmp_path / "adapter_config.json", **edits)
    with pytest.raises(specdec.SpecDecError, match=message):
        specdec.load(tmp_path, device="cpu")


def test_an_adapter_for_another_model_is_refused(tiny, tmp_path):
    adapted(tiny("t5"), tmp_path)
    edit_json(tmp_path / "adapter_config.json", base_model_name_or_path=str(tiny("bart")))
    with pytest.raises(specdec.SpecDecError, match="does not fit its base"):
        specdec.load(tmp_path, device="cpu")


def test_an_adapter_that_stores_a_weight_and_its_factors(tiny, tmp_path):
    theirs, file = adapted(tiny("t5"), tmp_path), tmp_path / "adapter_model.safetensors"
    whole = {k: w for k, w in theirs.model.state_dict().items() if ".base_layer." in k}
    for weight in whole.values():
        weight *= 1.5
    save_file(load_file(file) | whole, file)
    [result] = specdec.load(tmp_path, device="cpu").generate(TEXTS[:1], max_new_tokens=12)
    assert_greedy(result, theirs.greedy(TEXTS[0], max_new_tokens=12))
