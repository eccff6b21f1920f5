"""A checkpoint's generation settings, and the user's overrides, as logit rules."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from specdec.decoding.logit_rules import LogitRules
from specdec.errors import SpecDecError, option
from specdec.io.records import read_json
from specdec.model.config import ModelConfig
from specdec.options import BeamSettings, Options, is_whole_number

logger = logging.getLogger(__name__)

# The output limit, in tokens, for a checkpoint that sets none.
GENEROUS_LIMIT = 1024

# Generation settings of transformers that we do not implement, each with its neutral value.
_NOT_APPLIED = {
    "num_beams": 1,
    "num_beam_groups": 1,
    "diversity_penalty": 0,
    "do_sample": False,
    "num_return_sequences": 1,
    "penalty_alpha": 0,
    "guidance_scale": 1,
    "encoder_no_repeat_ngram_size": 0,
    "encoder_repetition_penalty": 1,
    "exponential_decay_length_penalty": None,
    "sequence_bias": None,
    "force_words_ids": None,
    "forced_decoder_ids": None,
    "constraints": None,
    "stop_strings": None,
    "max_time": None,
    "dola_layers": None,
    "token_healing": False,
    "watermarking_config": None,
}
# A checkpoint's sampling settings, which are not applied either.
_NOT_APPLIED_TO_SAMPLES = {
    "temperature": 1,
    "top_k": 0,
    "top_p": 1,
    "min_p": 0,
    "top_h": None,
    "typical_p": 1,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
}


def read_settings(folder: Path) -> dict[str, Any]:
    """The settings that are not null. Older checkpoints keep them in config.json."""
    if (folder / "generation_config.json").exists():
        settings = read_json(folder / "generation_config.json")
    else:
        settings = read_json(folder / "config.json")
        # Older configs spell out transformers' defaults, which the model's author did not choose.
        if settings.get("max_length") == 20:
            del settings["max_length"]
        if settings.get("top_k") == 50:
            del settings["top_k"]
        if settings.get("force_bos_token_to_be_generated"):
            settings["forced_bos_token_id"] = settings.get("bos_token_id")
    return {name: value for name, value in settings.items() if value is not None}


def unapplied_settings(settings: Mapping[str, Any]) -> list[str]:
    return [
        f"{name}={settings[name]}"
        for name, harmless in _NOT_APPLIED.items()
        if settings.get(name, harmless) not in (harmless, [], {})
    ]


def beam_defaults(settings: Mapping[str, Any]) -> BeamSettings:
    stated = {key: settings[key] for key in ("length_penalty", "early_stopping") if key in settings}
    Options(beam=2, **stated)  # checks them
    return BeamSettings(**stated)


def sampling_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    named = _NOT_APPLIED_TO_SAMPLES.items()
    return {name: settings[name] for name, usual in named if settings.get(name, usual) != usual}


def checkpoint_rules(settings: Mapping[str, Any], config: ModelConfig) -> LogitRules:
    size, positions = config.decoder.vocab_size, config.decoder.max_positions
    start = settings.get("decoder_start_token_id", settings.get("bos_token_id"))
    eos_tokens = _tokens("eos_token_id", _as_list(settings.get("eos_token_id")), size)
    stated = Options(
        max_new_tokens=_new_tokens(settings, "max"),
        no_repeat_ngram_size=settings.get("no_repeat_ngram_size"),
        repetition_penalty=settings.get("repetition_penalty"),
        forced_bos_token_id=settings.get("forced_bos_token_id"),
        # If several tokens are forced, greedy decoding takes the lowest id.
        forced_eos_token_id=min(_as_list(settings.get("forced_eos_token_id"))),
        # As in transformers, a checkpoint's bad words do not ban EOS.
        bad_words_ids=[
            word
            for word in settings.get("bad_words_ids", [])
            if not (len(word) == 1 and word[0] in eos_tokens)
        ],
        suppress_tokens=settings.get("suppress_tokens"),
        begin_suppress_tokens=settings.get("begin_suppress_tokens"),
    )
    fields = _changes(stated, size)
    limit = fields.pop("max_new_tokens", GENEROUS_LIMIT)
    return LogitRules(
        start_token=_token("decoder_start_token_id", start, size),
        eos_tokens=eos_tokens,
        max_new_tokens=min(limit, positions or limit),
        min_new_tokens=int(_new_tokens(settings, "min") or 0),
        renormalizes=bool(settings.get("renormalize_logits")),
        **fields,
    )


def overridden_rules(rules: LogitRules, options: Options, config: ModelConfig) -> LogitRules:
    rules = replace(rules, **_changes(options, config.decoder.vocab_size))
    if (positions := config.decoder.max_positions) and rules.max_new_tokens > positions:
        logger.warning("outputs end at the model's last position, %d tokens", positions)
        rules = replace(rules, max_new_tokens=positions)
    if (options.min_new_tokens or 0) > rules.max_new_tokens:
        raise SpecDecError(
            f"{option('min_new_tokens')} {options.min_new_tokens} is more than the limit of "
            f"{rules.max_new_tokens} tokens (see {option('max_new_tokens')})"
        )
    return rules


def _changes(options: Options, vocab_size: int) -> dict[str, Any]:
    """The fields of `LogitRules` that these options set."""
    changes: dict[str, Any] = {}
    for name in ("max_new_tokens", "min_new_tokens", "no_repeat_ngram_size", "repetition_penalty"):
        if (value := getattr(options, name)) is not None:
            changes[name] = float(value) if name == "repetition_penalty" else int(value)
    for name, position in (("forced_bos_token_id", "first"), ("forced_eos_token_id", "last")):
        if (value := getattr(options, name)) is not None:
            token = None if value == "none" else _token(name, value, vocab_size)
            changes[f"forced_{position}_token"] = token
    for name in ("suppress_tokens", "begin_suppress_tokens"):
        if (value := getattr(options, name)) is not None:
            changes[name] = _tokens(name, value, vocab_size)
    if (words := options.bad_words_ids) is not None:
        if not isinstance(words, list | tuple) or not all(words):
            raise SpecDecError(
                f"{option('bad_words_ids')} must be a list of non-empty lists of token ids"
            )
        changes["bad_words_ids"] = tuple(_tokens("bad_words_ids", w, vocab_size) for w in words)
    return changes


def _new_tokens(settings: Mapping[str, Any], bound: str) -> int | None:
    length = settings.get(f"{bound}_length")  # counts the start token
    return settings.get(f"{bound}_new_tokens", None if length is None else max(length - 1, 0))


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _tokens(name: str, values: Any, vocab_size: int) -> tuple[int, ...]:
    if not isinstance(values, list | tuple):
        raise SpecDecError(f"{option(name)} takes a list of token ids, not {values!r}")
    return tuple(_token(name, value, vocab_size) for value in values)


def _token(name: str, value: Any, vocab_size: int) -> int:
    if not (is_whole_number(value) and 0 <= value < vocab_size):
        raise SpecDecError(f"{option(name)} takes token ids below {vocab_size}, not {value!r}")
    return int(value)
