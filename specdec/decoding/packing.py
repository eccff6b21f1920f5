"""Requests and their logit rules, as the C code reads them: see kernels/csrc/rules.h."""

from array import array
from collections.abc import Iterable
from functools import lru_cache
from itertools import chain
from struct import Struct

from specdec.decoding.logit_rules import LogitRules
from specdec.decoding.request import Request
from specdec.model.config import StackConfig
from specdec.model.native import check_input

NO_TOKEN = -1
_RULES, _REQUEST = Struct("5qd" + 6 * "Pq" + "P"), Struct("PP4qd")


class PackedRequests:
    """An array of `Request`s, to pass to a C function."""

    def __init__(
        self, requests: Iterable[Request], histories: Iterable[list[int]] | None = None
    ) -> None:
        """`histories` take the place of the requests' own tokens."""
        self._kept: list[object] = []
        rows, own_histories = [], iter(histories or ())
        for request in requests:
            rules, tokens = _packed(request.rules), array("q", next(own_histories, request.tokens))
            self._kept += rules, tokens
            sizes = request.slot, len(request.source), request.draft_limit, request.draft_threshold
            rows.append(_REQUEST.pack(rules[0].buffer_info()[0], *tokens.buffer_info(), *sizes))
        self._as_parameter_ = b"".join(rows)


@lru_cache(maxsize=256)
def check_rules(rules: LogitRules, decoder: StackConfig) -> None:
    """The C code takes token ids and positions on trust."""
    tokens = [rules.start_token, rules.forced_first_token or 0, rules.forced_last_token or 0]
    tokens += chain(rules.eos_tokens, rules.suppress_tokens, rules.begin_suppress_tokens)
    tokens += chain(rules.forced_prefix, *rules.bad_words_ids, dict(rules.penalties))
    check_input(tokens, rules.max_new_tokens, decoder)


@lru_cache(maxsize=256)
def _packed(rules: LogitRules) -> list[array]:
    """The `Rules`, then the arrays that those point to."""
    words = [value for word in rules.bad_words_ids for value in (len(word), *word)]
    lists = [rules.eos_tokens, rules.suppress_tokens, rules.begin_suppress_tokens]
    arrays: list[array] = [array("q", each) for each in (*lists, rules.forced_prefix, words)]
    arrays.append(array("q", [token for token, _ in rules.penalties]))
    penalties = array("d", [nats for _, nats in rules.penalties])
    forced = rules.forced_first_token, rules.forced_last_token
    packed = _RULES.pack(
        rules.max_new_tokens,
        rules.min_new_tokens,
        *(NO_TOKEN if token is None else token for token in forced),
        rules.no_repeat_ngram_size,
        rules.repetition_penalty,
        *(value for each in arrays for value in each.buffer_info()),
        penalties.buffer_info()[0],
    )
    return [array("q", packed), *arrays, penalties]
