"""Turn a call's options and inputs into requests: token ids, logit rules and settings."""

import logging
import re
from dataclasses import replace
from typing import Any

from specdec.decoding.acceptance import Relaxed, Sampling, Strict
from specdec.decoding.logit_rules import LogitRules
from specdec.decoding.request import Request, Settings
from specdec.decoding.sampler import SamplingSettings
from specdec.errors import SpecDecError
from specdec.io.reading import Input
from specdec.loaders.fairseq.checkpoint import FairseqCheckpoint
from specdec.loaders.generation import overridden_rules
from specdec.loaders.opening import AnyCheckpoint
from specdec.options import BeamSettings, Options

logger = logging.getLogger(__name__)

_DEFAULT_TAU = 1.0
# White space and invisible characters.
_BLANK = re.compile(r"[\s\x00-\x1f\x7f\u200b-\u200f\u2060\ufeff]*")


class Preprocessor:
    """Making one checks the options against the checkpoint."""

    def __init__(self, checkpoint: AnyCheckpoint, options: Options) -> None:
        self.options = options
        self.tokenizer = checkpoint.tokenizer
        self.rules = overridden_rules(checkpoint.rules, options, checkpoint.config)
        self.source_limit = _source_limit(checkpoint, options)
        self._check_languages(options.source_lang, options.target_lang)
        self.settings = decoding_settings(options, checkpoint.beam_defaults)
        self._target_prefix = _target_prefix(checkpoint, options, self.rules)
        self._warnings_given: set[str] = set()
        if options.is_random and not isinstance(checkpoint, FairseqCheckpoint):
            stated = checkpoint.sampling_settings.items()
            if left := [f"{k}={v}" for k, v in stated if getattr(options, k, None) is None]:
                logger.warning("sampling goes without the checkpoint's %s", ", ".join(left))

    def check(self, given: Input) -> None:
        """Refuse an input whose own languages the model lacks."""
        try:
            self._check_languages(given.source_lang, given.target_lang)
        except SpecDecError as error:
            raise SpecDecError(f"{given.label}: {error}") from None

    def request(self, given: Input) -> Request:
        """For the input's first sample."""
        self.check(given)
        if self.is_blank(given.text):  # the model would answer it with invented text
            return self.blank_request(given)
        source_lang = given.source_lang or self.options.source_lang
        target_lang = given.target_lang or self.options.target_lang
        text, rules = self.options.prefix + given.text, self.rules
        if target_lang:
            text, rules = self._with_target_language(target_lang, text, rules)
        self._warn_of_missing_languages(source_lang, text, rules)

        source, length = self.tokenizer.encode(text, self.source_limit, source_lang)
        if truncated := length > len(source):
            logger.warning(
                "%s has %d tokens and is truncated to %d", given.label, length, len(source)
            )
        rules = self._with_target_prefix(rules)
        return Request(source, rules, self.settings, given.number, 0, truncated, given.label)

    def blank_request(self, given: Input) -> Request:
        return Request([], self.rules, self.settings, given.number, label=given.label)

    def default_rules(self) -> LogitRules:
        """The rules of an input that names no language of its own."""
        language = self.options.target_lang
        return self._with_target_language(language, "", self.rules)[1] if language else self.rules

    def _check_languages(self, source_lang: str | None, target_lang: str | None) -> None:
        if source_lang is not None:
            self.tokenizer.check_source_lang(source_lang)
        if target_lang is not None:
            self.tokenizer.language_token(target_lang)
            forced = self.options.forced_bos_token_id is not None
            if forced and self.tokenizer.language_place == "first":
                raise SpecDecError(
                    "--target-lang and --forced-bos-token-id both set the first token"
                )

    def is_blank(self, text: str) -> bool:
        if any(map(str.isalnum, text)):
            return False
        count = self.tokenizer.count_tokens
        return bool(_BLANK.fullmatch(text)) or count(text) == count("")

    def _with_target_language(
        self, language: str, text: str, rules: LogitRules
    ) -> tuple[str, LogitRules]:
        where, token = self.tokenizer.language_place, self.tokenizer.language_token(language)
        if where == "source":
            return f">>{language}<< {text}", rules
        # A fine-tuned mBART may force its language as the first token, and not start from it.
        if where == "first" or self.tokenizer.is_language_token(rules.forced_first_token):
            return text, replace(rules, forced_first_token=token)
        return text, replace(rules, start_token=token)

    def _with_target_prefix(self, rules: LogitRules) -> LogitRules:
        if not self._target_prefix:
            return rules
        first = [] if rules.forced_first_token is None else [rules.forced_first_token]
        return replace(rules, forced_prefix=(*first, *self._target_prefix))

    def _warn_of_missing_languages(
        self, source_lang: str | None, text: str, rules: LogitRules
    ) -> None:
        if not source_lang and (assumed := self.tokenizer.default_source_lang):
            self._warn_once(f"no --source-lang is given, so it is taken to be {assumed}")
        first_tokens = (rules.start_token, rules.forced_first_token)
        named = text.startswith(">>") or any(map(self.tokenizer.is_language_token, first_tokens))
        if self.tokenizer.language_place and not named:
            self._warn_once("no --target-lang is given, so the model picks the output's language")

    def _warn_once(self, message: str) -> None:
        if message not in self._warnings_given:
            self._warnings_given.add(message)
            logger.warning(message)


def decoding_settings(options: Options, beam_defaults: BeamSettings) -> Settings:
    settings = Settings(
        Strict(),
        block_size=options.block_size,
        batch_size=options.batch_size,
        batch_tokens=options.batch_tokens,
    )
    if options.has_beams:
        given: dict[str, Any] = {
            "size": options.beam,
            "outputs": options.nbest,
            "length_penalty": options.length_penalty,
            "early_stopping": options.early_stopping,
        }
        settings.beams = replace(beam_defaults, **{k: v for k, v in given.items() if v is not None})
    elif options.is_random:
        seed = options.seeded().seed
        assert seed is not None
        settings.acceptance = Sampling(float(options.lenience or 1))
        settings.sampling = SamplingSettings(
            seed=int(seed),
            temperature=float(options.temperature or 1),
            top_k=options.top_k and int(options.top_k),
            top_p=float(options.top_p or 1),
        )
    elif options.beta > 1:
        tau = _DEFAULT_TAU if options.tau is None else options.tau
        settings.acceptance = Relaxed(options.beta, tau)
    return settings


def _target_prefix(checkpoint: AnyCheckpoint, options: Options, rules: LogitRules) -> list[int]:
    # A closing space belongs to the next token.
    if not (text := (options.target_prefix or "").rstrip()):
        return []
    [tokens] = checkpoint.tokenizer.encode_outputs([text])
    if any(t in rules.eos_tokens or t >= checkpoint.config.decoder.vocab_size for t in tokens):
        raise SpecDecError("--target-prefix holds a special token that an output cannot go on from")
    if len(tokens) + 2 > rules.max_new_tokens:  # a forced first token, and EOS
        raise SpecDecError(
            f"--target-prefix has {len(tokens)} tokens, which leaves no room under the limit of "
            f"{rules.max_new_tokens} (see --max-new-tokens)"
        )
    return tokens


def _source_limit(checkpoint: AnyCheckpoint, options: Options) -> int:
    limit = options.max_source_tokens
    if limit is None:
        return checkpoint.max_source_tokens
    if limit > (checkpoint.config.encoder.max_positions or limit):
        raise SpecDecError(
            f"--max-source-tokens {limit} is past the model's last position, "
            f"{checkpoint.config.encoder.max_positions}"
        )
    if limit <= checkpoint.tokenizer.count_tokens(""):
        raise SpecDecError(f"--max-source-tokens {limit} leaves no room beside the special tokens")
    return int(limit)
