"""What a checkpoint's tokenizer can read of a text."""

import re
import sys

from specdec.loaders.opening import AnyCheckpoint

# In characters. Tokenizing all of a huge text would hold up other threads, to no purpose.
READ_AT_FIRST = 2**16
# White space and invisible characters.
_BLANK = re.compile(r"[\s\x00-\x1f\x7f\u200b-\u200f\u2060\ufeff]*")


def can_read(checkpoint: AnyCheckpoint, text: str) -> bool:
    """Whether the text tokenizes with no unknown token."""
    tokenizer = checkpoint.tokenizer
    return tokenizer.unknown_tokens[0] not in tokenizer.encode(text, sys.maxsize)[0]


def is_blank(checkpoint: AnyCheckpoint, text: str) -> bool:
    if any(map(str.isalnum, text)):
        return False
    if _BLANK.fullmatch(text):
        return True
    # If the start of the text has tokens, the rest need not be tokenized.
    count, start = checkpoint.tokenizer.count_tokens, text[:READ_AT_FIRST]
    return all(count(part) == count("") for part in dict.fromkeys([start, text]))
