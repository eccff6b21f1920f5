"""Turn a call's options and inputs into requests, and check the outputs against them."""

import logging
import sys
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from typing import Any

from specdec.checks import text_warnings
from specdec.decoding.acceptance import CustomRule, Relaxed, Sampling, Strict
from specdec.decoding.logit_rules import LogitRules
from specdec.decoding.request import Output, Request, Settings, shared_length
from specdec.decoding.rescoring import Pair
from specdec.decoding.sampler import SamplingSettings
from specdec.drafters.task import Task
from specdec.errors import SpecDecError, option, prefixing_errors
from specdec.io.reading import Input
from specdec.loaders.fairseq.tokenizer import FairseqTokenizer
from specdec.loaders.generation import GENEROUS_LIMIT, overridden_rules
from specdec.loaders.opening import AnyCheckpoint
from specdec.loaders.readable import READ_AT_FIRST, is_blank
from specdec.loaders.tasks import Direction
from specdec.loaders.tokenizer import Tokenizer
from specdec.options import BATCHING, BeamSettings, Options

logger = logging.getLogger(__name__)

_DEFAULT_TAU = 1.0
# Only the first few truncated inputs get a warning each.
_MOST_NAMED = 5
# In tokens. Drafting time grows with the hint's length.
_LONGEST_HINT = 4096
# T5 has no last position, but it was trained on sources of this many tokens.
_TRAINED_LENGTH = 512


@dataclass(frozen=True)
class Source:
    """An input as token ids. A caller that has ids need give only `tokens`."""

    # With the prefix and the special tokens. A blank input has none.
    tokens: list[int]
    # None means the call's rules.
    rules: LogitRules | None = None
    # As in `Input`.
    number: int = 0
    label: str = "a source"
    hint: list[int] = field(default_factory=list)
    truncated: bool = False
    # The input that was tokenized. If it is None, the outputs get no warnings.
    given: Input | None = None


class Preprocessor:
    """Makes one call's requests. Raises SpecDecError if the options do not suit the model."""

    def __init__(
        self,
        checkpoint: AnyCheckpoint,
        options: Options,
        translates: bool | None = None,
        cuts: bool = False,
        **extras: Any,
    ) -> None:
        """`translates` says how to check the outputs. By default, the model and prefix decide.

        A source that is too long is refused, unless `max_source_tokens` is set. With `cuts`, it is
        cut to the length that the model was trained on. `extras` are for `decoding_settings`.
        """
        self.options, self._checkpoint, self._translates = options, checkpoint, translates
        self.tokenizer, self._tasks = checkpoint.tokenizer, checkpoint.tasks
        self.rules = overridden_rules(checkpoint.rules, options, checkpoint.config)
        self._decoder = checkpoint.config.decoder
        self.source_limit = _source_limit(checkpoint, options, cuts)
        self._cuts = cuts or options.max_source_tokens is not None
        # A call's inputs often share one hint, or one target prefix.
        self._output_tokens = lru_cache(2)(partial(_output_tokens, self.tokenizer))
        self.direction = self._direction(options.source_lang, options.target_lang)
        self.settings = decoding_settings(options, checkpoint.beam_defaults, **extras)
        self._target_prefix = self._prefix_tokens(options.target_prefix)
        self._warnings_given: set[str] = set()
        self._truncated = 0
        if options.is_random:
            stated = checkpoint.sampling_settings.items()
            if left := [f"{k}={v}" for k, v in stated if getattr(options, k, None) is None]:
                logger.warning("sampling goes without the checkpoint's %s", ", ".join(left))

    def check(self, given: Input) -> Direction:
        """Refuse an input whose own languages or target prefix the model cannot take."""
        with prefixing_errors(given.label):
            self._prefix_tokens(given.target_prefix)
            if given.source_lang is None and given.target_lang is None:
                return self.direction
            return self._direction(
                self.options.source_lang if given.source_lang is None else given.source_lang,
                self.options.target_lang if given.target_lang is None else given.target_lang,
            )

    def check_length(self, given: Input) -> None:
        """Like `check`, and refuse a source that is too long now, not when its turn comes."""
        # Hardly any text has more tokens than twice its bytes, so most lines need no counting.
        size = len((self.check(given).prefix + given.text).encode())
        if not self._cuts and 2 * size > self.source_limit:
            self.source(given)

    def source(self, given: Input | Source) -> Source:
        """Tokenize an input, and cut or refuse a source that is too long."""
        if isinstance(given, Source):
            tokens, limit = given.tokens, self.source_limit
            if len(tokens) > limit:
                self._note_excess(f"{given.label} has {len(tokens)} tokens")
                given = replace(given, tokens=tokens[: limit - 1] + tokens[-1:], truncated=True)
            return given
        if given.problem:
            raise SpecDecError(given.problem)
        if is_blank(self._checkpoint, given.text):  # the model would answer with invented text
            self.check(given)
            return Source([], number=given.number, label=given.label, given=given)
        return self._tokenized(given)

    def request(self, given: Input | Source, sample: int = 0) -> Request:
        source = given if isinstance(given, Source) else self.source(given)
        return Request(
            source.tokens,
            source.rules or self.default_rules(),
            self.settings,
            source.number,
            sample,
            source.truncated,
            source.label,
            source.hint,
        )

    def pair(self, source: Source, target: str) -> tuple[Pair, bool]:
        """The tokens to rescore, and whether the source was truncated."""
        if source.given and not source.tokens:  # even a blank source gives its target a score
            source = self._tokenized(source.given)
        rules, tokenizer = source.rules or self.default_rules(), self.tokenizer
        if rules.forced_first_token is not None:
            opening = [rules.forced_first_token]
        else:  # as in the model's training, where BART's targets open with <s>
            opening = [] if tokenizer.language_place else tokenizer.encode("", sys.maxsize)[0][:-1]
        unknown, size = tokenizer.unknown_tokens[1], self._decoder.vocab_size
        words = (t if t < size else unknown for t in tokenizer.encode_outputs([target])[0])
        tokens = [*opening, *words, rules.eos_tokens[0]]
        if len(tokens) > (limit := min(self._decoder.max_positions or sys.maxsize, GENEROUS_LIMIT)):
            raise SpecDecError(
                f"the target of {source.label} has {len(tokens)} tokens, and the limit is {limit}"
            )
        return Pair(source.tokens, [rules.start_token, *tokens]), source.truncated

    def _tokenized(self, given: Input) -> Source:
        source_lang, target_lang, prefix = self.check(given)
        text, rules = self._with_target_language(target_lang, prefix + given.text, self.rules)
        self._warn_of_missing_languages(source_lang, text, rules)
        limit, size = self.source_limit, READ_AT_FIRST
        tokens, length = self._encode(text[:size], limit, source_lang)
        while size < len(text) and length < 2 * limit:
            tokens, length = self._encode(text[: (size := 2 * size)], limit, source_lang)
        if length > limit:
            self._note_excess(
                f"{given.label} has {'at least ' * (size < len(text))}{length} tokens"
            )
        rules = self._with_target_prefix(rules, given.target_prefix)
        hint = self._output_tokens((given.hint or "")[:READ_AT_FIRST])
        hint = [*hint[:_LONGEST_HINT], *sorted(rules.eos_tokens)[:1]] if hint else []
        return Source(tokens, rules, given.number, given.label, hint, length > limit, given)

    def _note_excess(self, excess: str) -> None:
        """Warn that a source is cut, or refuse it. `excess` is a clause on its length."""
        limit = self.source_limit
        if not self._cuts:
            raise SpecDecError(
                f"{excess}, and the model reads {limit}: give {option('max_source_tokens')} "
                f"{limit} to cut it, or use `summarize` or `translate`, which take any length"
            )
        self._truncated += 1
        if self._truncated <= _MOST_NAMED:
            logger.warning("%s and is truncated to %d", excess, limit)

    def default_rules(self) -> LogitRules:
        """The rules of an input that has no language or target prefix of its own."""
        rules = self._with_target_language(self.direction.target, "", self.rules)[1]
        return self._with_target_prefix(rules, None)

    def task(self) -> Task:
        """What the call's options ask of the model, for a drafter to record."""
        source_lang, target_lang, prefix = self.direction
        tokenizer, rules = self.tokenizer, self.default_rules()

        def tokens(text: str) -> list[int]:
            text, _ = self._with_target_language(target_lang, text, self.rules)
            return self._encode(text, sys.maxsize, source_lang)[0]

        def opening(spelling: str) -> tuple[int, ...]:
            sources = list(map(tokens, [spelling.rstrip(), f"{spelling}The", f"{spelling}7"]))
            return tuple(sources[0][: shared_length(sources)])

        def language_among(*marks: int | None) -> int | None:
            return next(filter(tokenizer.is_language_token, marks), None)

        spellings = [prefix, prefix[:1].swapcase() + prefix[1:], prefix.lower()]
        is_marked = prefix or tokenizer.language_place
        pair = self._tasks.pair_for(prefix)
        return Task(
            prefix="" if pair else prefix,
            source_lang=pair[0] if pair else source_lang,
            target_lang=pair[1] if pair else target_lang,
            openings=tuple(dict.fromkeys(map(opening, spellings))) if is_marked else ((),),
            source_end=language_among(*tokens("")[-1:]),
            output_start=language_among(rules.forced_first_token, rules.start_token),
        )

    def count_tokens(self, text: str) -> int:
        """The length of the source that `request` would make, before truncation."""
        source_lang, target_lang, prefix = self.direction
        text, _ = self._with_target_language(target_lang, prefix + text, self.rules)
        return self._encode(text, sys.maxsize, source_lang)[1]

    def warnings(
        self, given: Input | None, request: Request, output: Output, text: str
    ) -> set[str]:
        """The codes of what may be wrong with one output, whose text is `text`."""
        if not (given and request.source):
            return set()
        source_lang, target_lang, prefix = self.check(given)
        source, translates = prefix + given.text, self._translates
        if translates is None:
            is_within_one = source_lang and source_lang == target_lang
            translates = self._tasks.is_translation(source) and not is_within_one
        unknown_in_source, unknown_in_output = self.tokenizer.unknown_tokens
        found = {
            "unknown_task": self._tasks.lacks_task(source),
            "source_truncated": request.source_truncated,
            "unknown_in_source": unknown_in_source in request.source,
            "unknown_in_output": unknown_in_output in output.tokens,
            "length_limit": output.finish_reason == "length",
            "padded": request.rules.min_new_tokens > len(request.source),
        }
        # A task that is written in the text is no part of what is translated.
        is_prefixed = translates and self._tasks.reads_prefix and not prefix
        content = given.text.partition(":")[2] if is_prefixed else given.text
        return {code for code in found if found[code]} | text_warnings(content, text, translates)

    def _direction(self, source_lang: str | None, target_lang: str | None) -> Direction:
        direction = self._tasks.direction(source_lang, target_lang)
        if direction.prefix and self.options.prefix:
            raise SpecDecError(
                f"{option('prefix')} and the languages both set T5's task: give only one"
            )
        forced = self.options.forced_bos_token_id is not None
        if target_lang and forced and self.tokenizer.language_place == "first":
            raise SpecDecError(
                f"{option('target_lang')} and {option('forced_bos_token_id')} both set the first "
                "token"
            )
        return direction._replace(prefix=direction.prefix or self.options.prefix)

    def _encode(self, text: str, limit: int, language: str | None) -> tuple[list[int], int]:
        is_told = self.tokenizer.default_source_lang is not None
        return self.tokenizer.encode(text, limit, language if is_told else None)

    def _with_target_language(
        self, language: str | None, text: str, rules: LogitRules
    ) -> tuple[str, LogitRules]:
        tokenizer = self.tokenizer
        if not (language and isinstance(tokenizer, Tokenizer) and tokenizer.language_place):
            return text, rules
        where, token = tokenizer.language_place, tokenizer.language_token(language)
        if where == "source":
            return f">>{language}<< {text}", rules
        # A fine-tuned mBART may force its language as the first token, and not start from it.
        if where == "first" or self.tokenizer.is_language_token(rules.forced_first_token):
            return text, replace(rules, forced_first_token=token)
        return text, replace(rules, start_token=token)

    def _with_target_prefix(self, rules: LogitRules, own: str | None) -> LogitRules:
        if not (tokens := self._target_prefix if own is None else self._prefix_tokens(own)):
            return rules
        first = [] if rules.forced_first_token is None else [rules.forced_first_token]
        return replace(rules, forced_prefix=(*first, *tokens))

    def _prefix_tokens(self, target_prefix: str | None) -> list[int]:
        # A trailing space belongs to the next token.
        if not (text := (target_prefix or "").rstrip()):
            return []
        rules, tokens = self.rules, self._output_tokens(text)
        if any(t in rules.eos_tokens or t >= self._decoder.vocab_size for t in tokens):
            raise SpecDecError(
                f"{option('target_prefix')} holds a special token that an output cannot go on from"
            )
        has_first = rules.forced_first_token is not None or self.tokenizer.language_place == "first"
        if has_first + len(tokens) >= rules.max_new_tokens:  # at least EOS must follow
            raise SpecDecError(
                f"{option('target_prefix')} has {len(tokens)} tokens, which leaves no room under "
                f"the limit of {rules.max_new_tokens} (see {option('max_new_tokens')})"
            )
        return tokens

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


def decoding_settings(options: Options, beam_defaults: BeamSettings, **extras: Any) -> Settings:
    """`extras` are the fields of `Settings` that are not options, such as `traces`."""
    way: dict[str, Any] = {"acceptance": Strict()}
    if options.has_beams:
        given: dict[str, Any] = {
            "size": options.beam,
            "outputs": options.nbest,
            "length_penalty": options.length_penalty,
            "early_stopping": options.early_stopping,
        }
        way["beams"] = replace(beam_defaults, **{k: v for k, v in given.items() if v is not None})
    elif options.is_random:
        seed = options.seeded().seed
        assert seed is not None
        way["acceptance"] = Sampling(float(options.lenience or 1))
        way["sampling"] = SamplingSettings(
            seed=int(seed),
            temperature=float(options.temperature or 1),
            top_k=options.top_k and int(options.top_k),
            top_p=float(options.top_p or 1),
        )
    elif options.acceptance is not None:
        way["acceptance"] = CustomRule(options.acceptance)
    elif options.beta > 1:
        tau = _DEFAULT_TAU if options.tau is None else options.tau
        way["acceptance"] = Relaxed(options.beta, tau)
    sizes = {name: getattr(options, name) for name in ("block_size", *BATCHING)}
    return Settings(**way, **sizes, **extras)


def _output_tokens(tokenizer: Tokenizer | FairseqTokenizer, text: str) -> list[int]:
    return tokenizer.encode_outputs([text])[0] if text else []


def _source_limit(checkpoint: AnyCheckpoint, options: Options, cuts: bool) -> int:
    limit, positions = options.max_source_tokens, checkpoint.config.encoder.max_positions
    if limit is None:
        return (positions or _TRAINED_LENGTH) if cuts else checkpoint.max_source_tokens
    if positions and limit > positions:
        raise SpecDecError(
            f"{option('max_source_tokens')} {limit} is past the model's last position, {positions}"
        )
    if limit <= checkpoint.tokenizer.count_tokens(""):
        raise SpecDecError(
            f"{option('max_source_tokens')} {limit} leaves no room beside the special tokens"
        )
    return int(limit)
