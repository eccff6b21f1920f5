"""Requests and their logit rules, as the C code reads them: see kernels/csrc/boundary.h."""

import sys
from collections.abc import Iterable
from functools import lru_cache
from itertools import chain

from specdec.decoding.drafting import Row
from specdec.decoding.logit_rules import LogitRules
from specdec.decoding.sampler import Sampler
from specdec.kernels.bindings import Buffer, C, Pointer, array_of, ffi, integers, struct
from specdec.model.config import StackConfig
from specdec.model.native import check_input


def request_list(rows: Iterable[Row]) -> Buffer:
    fields = [
        {
            "rules": rules_struct(row.request.rules),
            "sampler": _sampler_struct(row.request.sampler),
            "history": integers(row.tokens),
            "slot": row.slot,
            "source_length": len(row.request.source),
            "draft_limit": row.limit,
            "draft_threshold": row.threshold,
        }
        for row in rows
    ]
    return array_of("Request", fields)


@lru_cache(maxsize=256)
def check_rules(rules: LogitRules, decoder: StackConfig) -> None:
    """Refuse token ids and lengths that the model lacks, before they reach the C code."""
    tokens = [rules.start_token, rules.forced_first_token or 0, rules.forced_last_token or 0]
    tokens += chain(rules.eos_tokens, rules.suppress_tokens, rules.begin_suppress_tokens)
    tokens += chain(rules.forced_prefix, *rules.bad_words_ids, dict(rules.penalties))
    check_input(tokens, rules.max_new_tokens, decoder)


@lru_cache(maxsize=1024)
def _sampler_struct(sampler: Sampler | None) -> Pointer:
    if sampler is None:
        return ffi.NULL
    settings = sampler.settings
    return struct(
        "Sampler",
        key=[sampler.key >> 32 * word & 0xFFFFFFFF for word in range(C.KEY_WORDS)],
        temperature=settings.bounded_temperature,
        top_p=settings.top_p,
        top_k=min(settings.top_k or 0, sys.maxsize),
    )


@lru_cache(maxsize=256)
def rules_struct(rules: LogitRules) -> Pointer:
    first, last = rules.forced_first_token, rules.forced_last_token
    return struct(
        "Rules",
        max_new_tokens=rules.max_new_tokens,
        min_new_tokens=rules.min_new_tokens,
        forced_first=C.NO_TOKEN if first is None else first,
        forced_last=C.NO_TOKEN if last is None else last,
        no_repeat_ngram_size=rules.no_repeat_ngram_size,
        repetition_penalty=rules.repetition_penalty,
        eos=integers(rules.eos_tokens),
        suppress=integers(rules.suppress_tokens),
        begin_suppress=integers(rules.begin_suppress_tokens),
        forced_prefix=integers(rules.forced_prefix),
        bad_words=integers([n for word in rules.bad_words_ids for n in (len(word), *word)]),
        penalized=integers([token for token, _ in rules.penalties]),
        penalties=array_of("double", [nats for _, nats in rules.penalties]),
    )
