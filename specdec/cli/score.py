"""Score outputs against references with BLEU, chrF or ROUGE."""

import json
from argparse import ArgumentParser, Namespace
from contextlib import suppress

from specdec.errors import SpecDecError
from specdec.evaluation.fairseq_log import is_log, read_log
from specdec.evaluation.metrics import METRICS, TOKENIZERS, check_metrics, score
from specdec.text.inputs import parse_line
from specdec.text.reading import LineReader
from specdec.text.writing import LineWriter

_DEFAULT_METRICS = ("bleu", "chrf")


def add_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("-i", "--input", default="-", metavar="HYP", help="the outputs to score (default: stdin)")
    add(
        "-r",
        "--reference",
        action="extend",
        nargs="+",
        default=[],
        metavar="REF",
        help="one example a line; can be repeated (default: a fairseq log's T- lines)",
    )
    add(
        "--metrics",
        action="extend",
        nargs="+",
        metavar="NAME",
        help=f"any of {', '.join(METRICS)} (default: {' '.join(_DEFAULT_METRICS)})",
    )
    add("--format", choices=("text", "json"), default="text", help="default: text")
    add("--input-format", choices=("text", "jsonl", "fairseq"), help="of HYP (default: detected)")
    add("--tokenize", choices=TOKENIZERS, help="sacreBLEU's tokenizer for bleu (default: 13a)")
    add("--encoding", metavar="NAME", help="of every file (default: UTF-8, or what its BOM says)")
    add("--reference-encoding", metavar="NAME", help="of the references, if theirs is another")


def run(flags: Namespace) -> None:
    metrics = flags.metrics or _DEFAULT_METRICS
    check_metrics(metrics, flags.tokenize)
    if [flags.input, *flags.reference].count("-") > 1:
        raise SpecDecError("standard input can be read only once: name a file with -i or -r")
    if flags.reference_encoding is not None and not flags.reference:
        raise SpecDecError("--reference-encoding needs a reference file (-r)")

    name, lines = _read(flags.input, flags.encoding)
    hypotheses, logged_references = _parse(name, lines, flags.input_format or _detect(lines))
    references = [_read_reference(path, flags, name, hypotheses) for path in flags.reference]
    if not references:
        if logged_references is None:
            raise SpecDecError(
                f"give references with -r: {name} is not a fairseq log with a T- line for each id"
            )
        references = [logged_references]

    results = score(hypotheses, references, metrics, tokenize=flags.tokenize)
    with LineWriter("-") as writer:
        writer.write(json.dumps(results, indent=2) if flags.format == "json" else _table(results))


def _read(path: str, encoding: str | None) -> tuple[str, list[str]]:
    with LineReader(path, encoding) as reader:
        lines = [line for _, line in reader]
    if not lines:
        raise SpecDecError(f"{reader.name} is empty")
    # Outputs are UTF-8 even where references are not, and Latin-1 would read them with no error.
    if encoding is not None and _is_garbled_utf8("\n".join(lines), encoding):
        raise SpecDecError(
            f"{reader.name} is UTF-8, not {encoding}: where the files differ, give --encoding "
            "for the input and --reference-encoding for the references"
        )
    return reader.name, lines


def _is_garbled_utf8(text: str, encoding: str) -> bool:
    with suppress(UnicodeError):
        as_utf8 = text.encode(encoding).decode("utf-8-sig")
        return as_utf8 != text and not as_utf8.isascii() and "\0" not in as_utf8
    return False


def _detect(lines: list[str]) -> str:
    if is_log(lines):
        return "fairseq"
    with suppress(SpecDecError):
        parse_line(1, next((line for line in lines if line.strip()), "no rows"), "jsonl")
        return "jsonl"
    return "text"


def _parse(name: str, lines: list[str], input_format: str) -> tuple[list[str], list[str] | None]:
    """The hypotheses, and the references if the input holds them all."""
    try:
        if input_format != "fairseq":
            return [parse_line(n, line, input_format).text for n, line in enumerate(lines, 1)], None
        outputs = read_log(lines)
    except SpecDecError as error:
        raise SpecDecError(f"{name}, read with --input-format {input_format}: {error}") from None
    references = [output.reference for output in outputs if output.reference is not None]
    complete = len(references) == len(outputs)
    return [output.text for output in outputs], references if complete else None


def _read_reference(
    path: str, flags: Namespace, input_name: str, hypotheses: list[str]
) -> list[str]:
    encoding = flags.encoding if flags.reference_encoding is None else flags.reference_encoding
    name, lines = _read(path, encoding)
    if flags.input_format != "text" and (found := _detect(lines)) != "text":
        raise SpecDecError(
            f"{name} looks like {found} output, but -r takes plain text; "
            "--input-format text reads every file as that"
        )
    if len(lines) != len(hypotheses):
        raise SpecDecError(
            f"the numbers of examples differ: {_count(hypotheses, input_name)}, "
            f"{_count(lines, name)}"
        )
    return lines


def _count(texts: list[str], name: str) -> str:
    # A blank line can be an empty output, so it is pointed out and never dropped.
    blank = [number for number, text in enumerate(texts, 1) if not text.strip()]
    note = f" ({len(blank)} blank, first number {blank[0]})" if blank else ""
    return f"{len(texts)} in {name}{note}"


def _table(results: dict[str, dict]) -> str:
    rows = [
        f"{result['name']:<10} {result['score']:6.2f}  {result['signature']}"
        for key, result in results.items()
        if key != "compound_bleu"
    ]
    # Kept out of the column, where it would invite comparison with sacreBLEU's figure.
    if compound := results.get("compound_bleu"):
        rows += [
            "",
            f"{compound['name']} (tokenized; not comparable with sacreBLEU): "
            f"{compound['score']:.2f}",
            f"  {compound['signature']}",
        ]
    return "\n".join(rows).lstrip()
