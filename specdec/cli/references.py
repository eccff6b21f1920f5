"""Read references, and the texts that are scored against them."""

from argparse import ArgumentParser, Namespace
from contextlib import suppress

from specdec.cli.flags import refuse_flags
from specdec.errors import SpecDecError
from specdec.evaluation.fairseq_log import is_log
from specdec.evaluation.metrics import QUICK_METRICS, TOKENIZERS, Yardstick, check_metrics
from specdec.io.reading import Input, LineReader, json_row


def add_reference_flags(parser: ArgumentParser, about: str) -> None:
    add = parser.add_argument
    add("-r", "--reference", action="extend", nargs="+", default=[], metavar="REF", help=about)
    add("--reference-encoding", metavar="NAME", help="of the references (default: --encoding)")
    add("--tokenize", choices=TOKENIZERS, help="sacreBLEU's tokenizer for bleu (default: 13a)")


def add_yardstick_flags(parser: ArgumentParser, use: str) -> None:
    """References and one metric, for a command that scores its own outputs."""
    parser.add_argument("--metric", choices=QUICK_METRICS, help=f"{use} (default: bleu)")
    add_reference_flags(parser, f"{use}, one example a line; can be repeated")


def check_reference_flags(flags: Namespace) -> None:
    if not flags.reference:
        refuse_flags(flags, ["reference_encoding"], "needs a reference file (-r)")


def read_yardstick(flags: Namespace, input_name: str, inputs: list[Input]) -> Yardstick:
    metric, texts = flags.metric or "bleu", [given.text for given in inputs]
    check_metrics([metric], flags.tokenize)
    references = [
        read_aligned(flags, "reference", path, input_name, texts) for path in flags.reference
    ]
    return Yardstick(references, metric, flags.tokenize)


def read_aligned(
    flags: Namespace, role: str, path: str, input_name: str, inputs: list[str]
) -> list[str]:
    """Read plain text with one line for each input. `role` is "reference" or "source"."""
    encoding = vars(flags)[f"{role}_encoding"]
    name, lines = read_lines(path, flags.encoding if encoding is None else encoding)
    detects_formats = vars(flags).get("input_format", "text") != "text"
    if detects_formats and (found := detect_format(lines)) != "text":
        raise SpecDecError(
            f"{name} looks like {found} output, but -{role[0]} takes plain text; "
            "--input-format text reads every file as that"
        )
    return aligned(input_name, inputs, name, lines)


def aligned(input_name: str, inputs: list[str], name: str, texts: list[str]) -> list[str]:
    """One text for each input. Either file may have more lines at its end, if those are blank."""
    if "".join([*texts[len(inputs) :], *inputs[len(texts) :]]).strip():
        raise SpecDecError(
            f"the numbers of examples differ: {_count(inputs, input_name)}, {_count(texts, name)}"
        )
    return texts[: len(inputs)] + [""] * (len(inputs) - len(texts))


def read_lines(path: str, encoding: str | None) -> tuple[str, list[str]]:
    with LineReader(path, encoding) as reader:
        lines = [line for _, line in reader]
    if not lines:
        raise SpecDecError(f"{reader.name} is empty")
    # Our outputs are UTF-8 even if the references are not, and Latin-1 would silently garble them.
    if encoding is not None and _is_garbled_utf8("\n".join(lines), encoding):
        raise SpecDecError(
            f"{reader.name} is UTF-8, not {encoding}: where the files differ, give --encoding "
            "for the input and --reference-encoding for the references (--source-encoding for -s)"
        )
    return reader.name, lines


def _is_garbled_utf8(text: str, encoding: str) -> bool:
    with suppress(UnicodeError):
        as_utf8 = text.encode(encoding).decode("utf-8-sig")
        return as_utf8 != text and not as_utf8.isascii() and "\0" not in as_utf8
    return False


def detect_format(lines: list[str]) -> str:
    if is_log(lines):
        return "fairseq"
    with suppress(SpecDecError):
        json_row("line 1", next((line for line in lines if line.strip()), "no rows"))
        return "jsonl"
    return "text"


def _count(texts: list[str], name: str) -> str:
    # A blank line can be an empty output, so blank lines are counted and pointed out.
    blank = [number for number, text in enumerate(texts, 1) if not text.strip()]
    note = f" ({len(blank)} blank, first number {blank[0]})" if blank else ""
    return f"{len(texts)} in {name}{note}"
