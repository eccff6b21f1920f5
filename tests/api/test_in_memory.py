"""A transformers model and tokenizer that the caller has loaded already."""

import gc
import pickle
import weakref

import peft
import pytest
import torch
from reference import Reference, assert_greedy
from tiny import SENTENCES

import specdec


@pytest.mark.parametrize("name", ["bart", "t5-gated", "umt5", "fsmt", "marian-separate", "nllb"])
def test_it_decodes_as_it_is_now_and_is_left_unchanged(name, tiny):
    theirs = Reference(tiny(name))
    model, tokenizer = theirs.model, theirs.tokenizer
    with torch.no_grad():
        for weight in model.parameters():
            weight *= 1.1 if weight.requires_grad else 1
    model.generation_config.no_repeat_ngram_size = 2
    expected = [theirs.greedy(text, max_new_tokens=12) for text in SENTENCES[:3]]

    def described():
        weights = {key: tensor.tolist() for key, tensor in model.state_dict().items()}
        settings = model.config.to_dict(), model.generation_config.to_dict()
        return weights, settings, model.training, tokenizer(SENTENCES[1])["input_ids"]

    before = described()
    generator = specdec.load(model, tokenizer=tokenizer, device="cpu")
    languages = {"source_lang": "fr", "target_lang": "de"} if name == "nllb" else {}
    generator.generate(SENTENCES[:2], max_source_tokens=5, max_new_tokens=2, **languages)
    assert described() == before

    # The caller may go on training it, or free it.
    for tensor in model.state_dict().values():
        tensor.zero_()
    watched = weakref.ref(model)
    del theirs.model
    model = None
    gc.collect()
    assert watched() is None
    results = generator.generate(SENTENCES[:3], max_new_tokens=12)
    for result, each in zip(results, expected, strict=True):
        assert_greedy(result, each)


def test_it_gets_the_shipped_drafter():
    theirs = Reference("google-t5/t5-small")
    generator = specdec.load(theirs.model, tokenizer=theirs.tokenizer, device="cpu")
    [result] = generator.generate(["The house is wonderful."], target_lang="de", block_size=8)
    assert (result.text, result.passes < 4) == ("Das Haus ist wunderbar.", True)


def test_what_cannot_be_honoured_is_refused(tiny):
    theirs = Reference(tiny("bart"))
    model, tokenizer = theirs.model, theirs.tokenizer
    with pytest.raises(specdec.SpecDecError, match="needs its tokenizer"):
        specdec.load(model)
    with pytest.raises(specdec.SpecDecError, match="takes no revision"):
        specdec.load(model, tokenizer=tokenizer, revision="main")
    with pytest.raises(specdec.SpecDecError, match="Linear is not a transformers model"):
        specdec.load(torch.nn.Linear(1, 1), tokenizer=tokenizer)
    with pytest.raises(specdec.SpecDecError, match="can be pickled"):
        pickle.dumps(specdec.load(model, tokenizer=tokenizer))
    adapted = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"]))
    with pytest.raises(specdec.SpecDecError, match="merge_and_unload"):
        specdec.load(adapted, tokenizer=tokenizer)
