"""One input, and how a line of a file becomes one."""

import json
from dataclasses import dataclass

from specdec.errors import SpecDecError
from specdec.io.reading import BadLine, bare_line, check_size
from specdec.options import check_text


@dataclass
class Input:
    # The name to use in messages, such as "line 3".
    label: str
    text: str
    source_lang: str | None = None
    target_lang: str | None = None
    # The input's index, from 0. It seeds the input's random draws.
    number: int = 0
    # Why the line could not be read, if errors are to be reported instead of raised.
    problem: str | None = None

    def __post_init__(self) -> None:
        check_text(self.label, self.text)
        # Clean the text as a line of a file would be, so that both give the same output.
        self.text = bare_line(self.text)
        check_size(self.label, self.text)


def parse_line(number: int, line: str, input_format: str, lenient: bool = False) -> Input:
    """`input_format` is "text" or "jsonl". Unknown fields of a JSON row are ignored."""
    label = f"line {number}"
    try:
        given = _parse(label, line, input_format)
    except SpecDecError as error:
        if not lenient:
            raise
        given = Input(label, "", problem=str(error))
    given.number = number - 1
    return given


def _parse(label: str, line: str, input_format: str) -> Input:
    if isinstance(line, BadLine):
        raise SpecDecError(line)
    if input_format == "text":
        return Input(label, line)
    if not line.strip():
        return Input(label, "")
    try:
        row = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise SpecDecError(f"{label} is not JSON: {getattr(error, 'msg', error)}") from None
    if not isinstance(row, dict) or not isinstance(row.get("text"), str):
        raise SpecDecError(f'{label} must be a JSON object with a string in "text"')
    return Input(label, row["text"], row.get("source_lang"), row.get("target_lang"))
