"""Tiny random checkpoints of each family, with tokenizer files in the published formats."""

import io
import json
from pathlib import Path

import sentencepiece
import torch
import transformers
from tokenizers import ByteLevelBPETokenizer, CharBPETokenizer
from transformers.models.m2m_100.tokenization_m2m_100 import FAIRSEQ_LANGUAGE_CODES as M2M_CODES
from transformers.models.nllb.tokenization_nllb import FAIRSEQ_LANGUAGE_CODES as NLLB_CODES

DATA = Path(__file__).parents[1] / "data"
SENTENCES = (DATA / "sentences.en").read_text().splitlines()
ARTICLE = (DATA / "article.txt").read_text().strip()
POSITIONS = 64


def _sentencepiece(path, **settings):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([*SENTENCES, *ARTICLE.split(". ")]),
        model_writer=model,
        vocab_size=settings.pop("vocab_size", 200),
        character_coverage=1.0,
        minloglevel=2,
        num_threads=1,
        **settings,
    )
    path.write_bytes(model.getvalue())
    processor = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    return [processor.id_to_piece(index) for index in range(3, len(processor))]


def _write_vocabulary(path, pieces):
    path.write_text(json.dumps({piece: index for index, piece in enumerate(dict.fromkeys(pieces))}))


def _bart_files(folder):
    tokenizer = ByteLevelBPETokenizer()
    special = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
    tokenizer.train_from_iterator(
        [*SENTENCES, ARTICLE], vocab_size=400, special_tokens=special, show_progress=False
    )
    tokenizer.save_model(str(folder))
    return {"tokenizer_class": "BartTokenizer"}


def _t5_files(folder):
    _sentencepiece(folder / "spiece.model", pad_id=0, eos_id=1, unk_id=2, bos_id=-1)
    return {"tokenizer_class": "T5Tokenizer", "extra_ids": 4}


def _pegasus_files(folder):
    ids = {"pad_id": 0, "eos_id": 1, "unk_id": 2, "bos_id": -1}
    _sentencepiece(folder / "spiece.model", user_defined_symbols=["<n>"], **ids)
    return {"tokenizer_class": "PegasusTokenizer"}


def _marian_files(folder, separate=False, tags=()):
    source = _sentencepiece(folder / "source.spm")
    target = _sentencepiece(folder / "target.spm", vocab_size=150)
    if separate:
        _write_vocabulary(folder / "target_vocab.json", ["</s>", "<unk>", "<pad>", *target])
        _write_vocabulary(folder / "vocab.json", ["</s>", "<unk>", "<pad>", *source])
    else:
        pieces = ["</s>", "<unk>", *tags, *source, *target, "<pad>"]
        _write_vocabulary(folder / "vocab.json", pieces)
    return {"tokenizer_class": "MarianTokenizer", "separate_vocabs": separate}


def _mbart_files(folder, tokenizer_class="MBartTokenizer"):
    _sentencepiece(folder / "sentencepiece.bpe.model")
    return {"tokenizer_class": tokenizer_class, "bos_token": "<s>"}


def _m2m_files(folder):
    pieces = _sentencepiece(folder / "sentencepiece.bpe.model", model_type="bpe")
    _write_vocabulary(folder / "vocab.json", ["<s>", "<pad>", "</s>", "<unk>", *pieces])
    tags = [f"__{code}__" for code in M2M_CODES["m2m100"]]
    (folder / "special_tokens_map.json").write_text(json.dumps({"additional_special_tokens": tags}))
    return {"tokenizer_class": "M2M100Tokenizer"}


def _nllb_files(folder):
    _sentencepiece(folder / "sentencepiece.bpe.model", model_type="bpe")
    return {"tokenizer_class": "NllbTokenizer", "additional_special_tokens": NLLB_CODES}


def _fsmt_files(folder):
    """The two vocabularies have the same pieces in other orders, and the target's has more."""
    tokenizer = CharBPETokenizer()
    tokenizer.train_from_iterator([*SENTENCES, ARTICLE], vocab_size=300, show_progress=False)
    tokenizer.save_model(str(folder))
    (folder / "vocab.json").unlink()
    special, pieces = ["<s>", "<pad>", "</s>", "<unk>"], sorted(tokenizer.get_vocab())
    _write_vocabulary(folder / "vocab-src.json", [*special, *pieces])
    _write_vocabulary(folder / "vocab-tgt.json", [*special, *pieces[::-1], "ä", "ö</w>"])
    return {"tokenizer_class": "FSMTTokenizer", "langs": ["en", "de"]}


_SEPARATE = {"share_encoder_decoder_embeddings": False, "decoder_vocab_size": 150}
_MARIAN = {"activation_function": "swish", "scale_embedding": True}

# Name -> model type, tokenizer files, config.
RECIPES = {
    "bart": ("bart", _bart_files, {}),
    "bart-untied": ("bart", _bart_files, {"tie_word_embeddings": False}),
    "t5": ("t5", _t5_files, {}),
    "t5-gated": (
        "t5",
        _t5_files,
        {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False},
    ),
    "mt5": ("mt5", _t5_files, {}),
    "umt5": ("umt5", _t5_files, {"tie_word_embeddings": False}),
    "fsmt": ("fsmt", _fsmt_files, {}),
    "marian": ("marian", _marian_files, _MARIAN),
    "marian-separate": ("marian", lambda f: _marian_files(f, separate=True), _MARIAN | _SEPARATE),
    "marian-multi": ("marian", lambda f: _marian_files(f, tags=[">>deu<<", ">>fra<<"]), _MARIAN),
    "mbart": ("mbart", _mbart_files, {"scale_embedding": True}),
    "mbart50": ("mbart", lambda f: _mbart_files(f, "MBart50Tokenizer"), {"scale_embedding": True}),
    "m2m100": ("m2m_100", _m2m_files, {}),
    "nllb": ("m2m_100", _nllb_files, {}),
    "pegasus": (
        "pegasus",
        _pegasus_files,
        {"activation_function": "relu", "scale_embedding": True},
    ),
}


def save_tiny(name, folder, seed=0, **overrides):
    model_type, write_tokenizer, settings = RECIPES[name]
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "tokenizer_config.json").write_text(json.dumps(write_tokenizer(folder)))
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    if model_type == "umt5":  # transformers reads only its tokenizer.json
        tokenizer.save_pretrained(folder)
    pad, eos = tokenizer.pad_token_id, tokenizer.convert_tokens_to_ids("</s>")
    if is_t5 := model_type.endswith("t5"):
        size = {"d_kv": 6, "d_ff": 48, "num_layers": 3, "num_decoder_layers": 2, "num_heads": 4}
        size |= {"relative_attention_num_buckets": 8, "relative_attention_max_distance": 16}
    else:
        size = {"encoder_layers": 2, "encoder_attention_heads": 4, "encoder_ffn_dim": 48}
        size |= {"decoder_layers": 3, "decoder_attention_heads": 2, "decoder_ffn_dim": 40}
        size |= {"max_position_embeddings": POSITIONS}
    tokens = {
        "tokenizer_class": type(tokenizer).__name__,
        "vocab_size": max(tokenizer.get_vocab().values())
        + 1
        + getattr(tokenizer, "num_madeup_words", 0),
        "pad_token_id": pad,
        "eos_token_id": eos,
        "decoder_start_token_id": pad if is_t5 or model_type in ("marian", "pegasus") else eos,
    }
    if model_type == "fsmt":
        tokens["src_vocab_size"] = tokens.pop("vocab_size")
        tokens["tgt_vocab_size"] = tokenizer.tgt_vocab_size
    config = transformers.AutoConfig.for_model(
        model_type, **({"d_model": 32} | size | tokens | settings | overrides)
    )
    torch.manual_seed(seed)
    model = transformers.AutoModelForSeq2SeqLM.from_config(config)
    _liven(model, eos)
    if model_type == "marian":  # it starts from a zero vector
        model.get_decoder().embed_tokens.weight.data[pad] = 0
    if model_type in ("marian", "fsmt"):  # they never say their pad token
        model.generation_config.bad_words_ids = [[pad]]
    model.save_pretrained(folder)
    return folder


@torch.no_grad()
def _liven(model, eos):
    """A fresh model repeats one token. This one's output depends on its source, and often ends."""
    for name, weight in model.named_parameters():
        is_fsmt_table = model.config.model_type == "fsmt" and "positions" in name
        if is_fsmt_table or not weight.requires_grad:  # the sinusoids
            continue
        if weight.dim() == 1:
            weight.normal_(1.0 if name.endswith("weight") else 0.0, 0.05)
        else:
            feed_forward = ".fc" in name or "Dense" in name
            weight.normal_(0, 0.4 if feed_forward else 0.25)
            weight -= weight.mean(dim=1, keepdim=True)  # or the activations' mean drowns the rest
    if hasattr(model, "final_logits_bias"):
        model.final_logits_bias.normal_(0, 0.1)
        model.final_logits_bias[0, eos] = 1.0


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
