"""Score outputs against references with BLEU, chrF or ROUGE."""

import json
from argparse import ArgumentParser, Namespace

from specdec.cli.references import (
    add_reference_flags,
    check_reference_flags,
    detect_format,
    read_lines,
    read_references,
)
from specdec.errors import SpecDecError
from specdec.evaluation.fairseq_log import read_log
from specdec.evaluation.metrics import METRICS, check_metrics, score
from specdec.text.inputs import parse_line
from specdec.text.writing import LineWriter

_DEFAULT_METRICS = ("bleu", "chrf")


def add_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("-i", "--input", default="-", metavar="HYP", help="the outputs to score (default: stdin)")
    add(
        "--metrics",
        action="extend",
        nargs="+",
        metavar="NAME",
        help=f"any of {', '.join(METRICS)} (default: {' '.join(_DEFAULT_METRICS)})",
    )
    add("--format", choices=("text", "json"), default="text", help="default: text")
    add("--input-format", choices=("text", "jsonl", "fairseq"), help="of HYP (default: detected)")
    add("--encoding", metavar="NAME", help="of every file (default: UTF-8, or what its BOM says)")
    add_reference_flags(parser, "one example a line; can be repeated (default: a log's T- lines)")


def run(flags: Namespace) -> None:
    metrics = flags.metrics or _DEFAULT_METRICS
    check_metrics(metrics, flags.tokenize)
    check_reference_flags(flags)

    name, lines = read_lines(flags.input, flags.encoding)
    hypotheses, logged_references = _parse(name, lines, flags.input_format or detect_format(lines))
    references = read_references(flags, name, hypotheses, flags.input_format != "text")
    if not references:
        if logged_references is None:
            raise SpecDecError(
                f"give references with -r: {name} is not a fairseq log with a T- line for each id"
            )
        references = [logged_references]

    results = score(hypotheses, references, metrics, tokenize=flags.tokenize)
    with LineWriter("-") as writer:
        writer.write(json.dumps(results, indent=2) if flags.format == "json" else _table(results))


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
