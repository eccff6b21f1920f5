"""T5's and BART's settings and tokenizers, read without transformers.

Importing transformers takes longer than all the rest of a short run. Each function here gives what
transformers would, or None if the checkpoint is in any way unusual.
"""

import json
from collections.abc import Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import tokenizers
from tokenizers import AddedToken, decoders, models, pre_tokenizers, processors

from specdec.io.records import read_json

_SIZES = {
    "t5": "vocab_size d_model d_kv d_ff num_layers num_heads relative_attention_num_buckets",
    "bart": "vocab_size d_model max_position_embeddings encoder_layers decoder_layers "
    "encoder_attention_heads decoder_attention_heads encoder_ffn_dim decoder_ffn_dim",
}
_ALIASES = {"hidden_size", "num_attention_heads", "head_dim"}
_TYPES = {
    "activation_function": str,
    "dense_act_fn": str,
    "is_gated_act": bool,
    "layer_norm_epsilon": float,
    "num_decoder_layers": int,
    "relative_attention_max_distance": int,
    "scale_decoder_outputs": bool,
    "scale_embedding": bool,
    "tie_word_embeddings": bool,
}
_SPECIAL_TOKENS = {
    "t5": {"eos_token": "</s>", "unk_token": "<unk>", "pad_token": "<pad>"},
    "bart": {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>", "pad_token": "<pad>"},
}
_SENTINELS = [f"<extra_id_{number}>" for number in range(100)]
_USUAL_SETTINGS: dict[str, dict[str, list[Any]]] = {
    "t5": {
        "tokenizer_class": ["T5Tokenizer", "T5TokenizerFast"],
        "extra_ids": [100],
        "additional_special_tokens": [_SENTINELS],
        "sp_model_kwargs": [{}],
        "clean_up_tokenization_spaces": [True, False],
    },
    "bart": {"tokenizer_class": ["BartTokenizer", "BartTokenizerFast"]},
}
_WITHOUT_EFFECT = {"model_max_length", "name_or_path", "special_tokens_map_file"}
# What `clean_up_tokenization_spaces` closes up, in this order.
_SPACED = (" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're")


def direct_config(stored: Mapping[str, Any]) -> Any | None:
    """An object with the attributes of transformers' config that `Family.configure` reads."""
    kind = str(stored.get("model_type"))
    wanted = [*_SIZES.get(kind, "unknown").split(), "eos_token_id", "decoder_start_token_id"]
    if not all(type(stored.get(key)) is int for key in wanted):
        return None
    config = SimpleNamespace(**stored)
    # In transformers, `num_hidden_layers` and the aliases override the family's names.
    layers = config.num_layers if kind == "t5" else config.encoder_layers
    if stored.get("num_hidden_layers", layers) != layers or _ALIASES & stored.keys():
        return None
    if any(type(stored[key]) is not usual for key, usual in _TYPES.items() if key in stored):
        return None
    if kind == "bart":
        return config if {"activation_function", "scale_embedding"} <= stored.keys() else None
    activations = {"relu": ("relu", False), "gated-gelu": ("gelu_new", True)}
    if (activation := activations.get(str(stored.get("feed_forward_proj", "relu")))) is None:
        return None
    defaults = {
        "relative_attention_max_distance": 128,
        "layer_norm_epsilon": 1e-6,
        "dense_act_fn": activation[0],
        "is_gated_act": activation[1],
        "scale_decoder_outputs": stored.get("tie_word_embeddings") is not False,
    }
    config = SimpleNamespace(**defaults | dict(stored))
    config.num_decoder_layers = stored.get("num_decoder_layers") or layers
    return config


class DirectTokenizer:
    """The part of a transformers tokenizer's interface that `Tokenizer` uses."""

    vocab_files_names: Mapping[str, str] = {}

    def __init__(self, inner: tokenizers.Tokenizer, closes_spaces: bool) -> None:
        self.backend_tokenizer, self._closes_spaces = inner, closes_spaces
        self.unk_token_id = inner.token_to_id("<unk>")
        added = inner.get_added_tokens_decoder()
        self.all_special_ids = [token for token in added if added[token].special]

    @classmethod
    def find(cls, folder: Path) -> "DirectTokenizer | None":
        config = read_json(folder / "config.json", missing_ok=True)
        kind, file = config.get("model_type"), folder / "tokenizer.json"
        is_extended = (folder / "added_tokens.json").exists() or config.get("tokenizer_class")
        if kind not in _USUAL_SETTINGS or not file.exists() or is_extended:
            return None
        settings: dict[str, Any] = {}
        for path in (folder / "special_tokens_map.json", folder / "tokenizer_config.json"):
            settings |= (own := read_json(path, missing_ok=True))
            usual = _USUAL_SETTINGS[kind] | {k: [v] for k, v in _SPECIAL_TOKENS[kind].items()}
            if any(own[key] not in usual.get(key, ()) for key in own.keys() - _WITHOUT_EFFECT):
                return None
        inner = (_t5 if kind == "t5" else _bart)(read_json(file))
        return inner and cls(inner, settings.get("clean_up_tokenization_spaces", False))

    def __call__(
        self, text: Any, add_special_tokens: bool = True, max_length: int | None = None, **_: Any
    ) -> dict[str, Any]:
        inner = self.backend_tokenizer
        inner.enable_truncation(max_length) if max_length else inner.no_truncation()
        if isinstance(text, str):
            return {"input_ids": inner.encode(text, add_special_tokens=add_special_tokens).ids}
        encoded = inner.encode_batch(text, add_special_tokens=add_special_tokens)
        return {"input_ids": [each.ids for each in encoded]}

    def get_vocab(self) -> dict[str, int]:
        return self.backend_tokenizer.get_vocab()

    def decode(
        self,
        tokens: list[int],
        skip_special_tokens: bool,
        clean_up_tokenization_spaces: bool = True,
    ) -> str:
        text = self.backend_tokenizer.decode(tokens, skip_special_tokens=skip_special_tokens)
        for spaced in _SPACED if self._closes_spaces and clean_up_tokenization_spaces else ():
            text = text.replace(spaced, spaced.strip())
        return text


def _t5(stored: dict[str, Any]) -> tokenizers.Tokenizer | None:
    """As transformers does, take only the pieces, the character map and the added tokens."""
    added, normalizer = stored["added_tokens"], stored["normalizer"] or {}
    [first, *_] = normalizer.get("normalizers") or [normalizer]
    usual = ["<pad>", "</s>", "<unk>", *reversed(_SENTINELS)]
    if first.get("type") != "Precompiled" or [each["content"] for each in added] != usual:
        return None
    # Python parses the scores exactly. The library's rounding could break a tie differently.
    inner = tokenizers.Tokenizer(models.Unigram(list(map(tuple, stored["model"]["vocab"])), 2))
    empty = {"model": {"type": "BPE", "vocab": {}, "merges": []}, "normalizer": first}
    inner.normalizer = tokenizers.Tokenizer.from_str(json.dumps(empty)).normalizer
    inner.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()]
    )
    inner.decoder = decoders.Metaspace()
    inner.add_tokens([AddedToken(**{k: v for k, v in t.items() if k != "id"}) for t in added])
    inner.post_processor = processors.TemplateProcessing(
        "$A </s>", "$A </s> $B </s>", [("</s>", inner.token_to_id("</s>"))]
    )
    return inner


def _bart(stored: dict[str, Any]) -> tokenizers.Tokenizer | None:
    added = [each["content"] for each in stored["added_tokens"] if each["special"]]
    parts = [stored[name] or {} for name in ("pre_tokenizer", "post_processor", "decoder")]
    is_usual = (
        added == ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
        and [part.get("type") for part in parts] == ["ByteLevel", "RobertaProcessing", "ByteLevel"]
        and not (stored["normalizer"] or stored["padding"] or parts[0]["add_prefix_space"])
        and parts[0].get("use_regex", True)
        and (parts[1]["cls"], parts[1]["sep"]) == (["<s>", 0], ["</s>", 2])
        and not any(v for k, v in stored["model"].items() if k not in ("type", "vocab", "merges"))
    )
    return tokenizers.Tokenizer.from_str(json.dumps(stored)) if is_usual else None
