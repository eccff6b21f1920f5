"""Score outputs against references with BLEU, chrF, ROUGE or COMET, or compare two systems."""

import json
from argparse import ArgumentParser, Namespace

from specdec.cli.flags import refuse_flags
from specdec.cli.references import (
    add_reference_flags,
    aligned,
    check_reference_flags,
    detect_format,
    read_aligned,
    read_lines,
)
from specdec.errors import SpecDecError, prefixing_errors
from specdec.evaluation.comet.client import DEFAULT_MODEL
from specdec.evaluation.fairseq_log import read_log
from specdec.evaluation.metrics import ALL_METRICS, check_comet, check_metrics, score
from specdec.evaluation.significance import RESAMPLES, SEED, check_settings, compare
from specdec.io.reading import json_row, parse_line
from specdec.io.writing import LineWriter

_DEFAULT_METRICS = ("bleu", "chrf")


def add_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("-i", "--input", default="-", metavar="HYP", help="the outputs to score (default: stdin)")
    add(
        "--metrics",
        action="extend",
        nargs="+",
        metavar="NAME",
        help=f"any of {', '.join(ALL_METRICS)} (default: {' '.join(_DEFAULT_METRICS)})",
    )
    add("--format", choices=("text", "json"), default="text", help="default: text")
    add(
        "--input-format",
        choices=("text", "jsonl", "fairseq"),
        help="of HYP and OLD (default: detected)",
    )
    add("--encoding", metavar="NAME", help="of every file (default: UTF-8, or what its BOM says)")
    add_reference_flags(parser, "one example a line; can be repeated (default: a log's T- lines)")

    add = parser.add_argument_group("COMET (run `specdec setup comet` first)").add_argument
    add("-s", "--source", metavar="SRC", help="the texts that were translated, one a line")
    add("--source-encoding", metavar="NAME", help="of the sources (default: --encoding)")
    add("--comet-model", metavar="NAME", help=f"a hub name or a path (default: {DEFAULT_MODEL})")

    add = parser.add_argument_group("paired bootstrap").add_argument
    add("--baseline", metavar="OLD", help="another system's outputs, to compare HYP with")
    add("--resamples", type=int, metavar="N", help=f"default: {RESAMPLES}")
    add("--seed", type=int, metavar="N", help=f"default: {SEED}")


def run(flags: Namespace) -> None:
    metrics = flags.metrics or _DEFAULT_METRICS
    check_metrics(metrics, flags.tokenize)
    check_comet(metrics, flags.source is not None, flags.comet_model, len(flags.reference))
    check_reference_flags(flags)
    if flags.source is None:
        refuse_flags(flags, ["source_encoding"], "needs a source file (-s)")
    if flags.baseline is None:
        refuse_flags(flags, ["resamples", "seed"], "needs --baseline")
    resamples = RESAMPLES if flags.resamples is None else flags.resamples
    seed = SEED if flags.seed is None else flags.seed
    check_settings(resamples, seed)

    name, hypotheses, logged_references = _read_outputs(flags.input, flags)
    references = [
        read_aligned(flags, "reference", each, name, hypotheses) for each in flags.reference
    ]
    if not references:
        if logged_references is None:
            raise SpecDecError(
                f"give references with -r: {name} is not a fairseq log with a T- line for each id"
            )
        references = [logged_references]
    sources = baseline = None
    if flags.source is not None:
        sources = read_aligned(flags, "source", flags.source, name, hypotheses)
    if flags.baseline is not None:
        baseline_name, baseline, baseline_references = _read_outputs(flags.baseline, flags)
        baseline = aligned(name, hypotheses, baseline_name, baseline)
        if not flags.reference and baseline_references not in (None, logged_references):
            raise SpecDecError(
                f"the T- lines of {name} and {baseline_name} differ: give references with -r"
            )
    _drop_blank_end([hypotheses, *references, *filter(None, [sources, baseline])])

    settings = {"tokenize": flags.tokenize, "sources": sources, "comet_model": flags.comet_model}
    if baseline is None:
        results = score(hypotheses, references, metrics, **settings)
    else:
        results = compare(
            hypotheses, baseline, references, metrics, **settings, resamples=resamples, seed=seed
        )
    with LineWriter("-") as writer:
        writer.write(json.dumps(results, indent=2) if flags.format == "json" else _table(results))


def _drop_blank_end(files: list[list[str]]) -> None:
    """Lines at the end that are blank in every file are no examples."""
    while len(files[0]) > 1 and not any(lines[-1].strip() for lines in files):
        for lines in files:
            lines.pop()


def _read_outputs(path: str, flags: Namespace) -> tuple[str, list[str], list[str] | None]:
    name, lines = read_lines(path, flags.encoding)
    return name, *_parse(name, lines, flags.input_format or detect_format(lines))


def _parse(name: str, lines: list[str], input_format: str) -> tuple[list[str], list[str] | None]:
    """The hypotheses, and the references if the input holds them all."""
    with prefixing_errors(f"{name}, read with --input-format {input_format}"):
        if input_format == "jsonl":
            lines = [json_row(f"line {n}", line)["text"] for n, line in enumerate(lines, 1)]
        if input_format != "fairseq":
            return [parse_line(n, line, "text").text for n, line in enumerate(lines, 1)], None
        outputs = read_log(lines)
    references = [output.reference for output in outputs if output.reference is not None]
    complete = len(references) == len(outputs)
    return [output.text for output in outputs], references if complete else None


def _table(results: dict[str, dict]) -> str:
    rows = [
        f"{result['name']:<10} {_figures(result)}  {result['signature']}"
        for key, result in results.items()
        if key != "compound_bleu"
    ]
    # Print it outside the table, so that nobody compares it with sacreBLEU's figure.
    compound = results.get("compound_bleu")
    apart = "compound-split BLEU (tokenized; not comparable with sacreBLEU):"
    comparison = next(iter(results.values())).get("comparison")
    if comparison is None:
        if compound:
            rows += ["", f"{apart} {compound['score']:.2f}", f"  {compound['signature']}"]
        return "\n".join(rows).lstrip()

    if compound:
        rows += ["", apart, f"{'':10} {_figures(compound)}  {compound['signature']}"]
    heading = f"{'':10} {'system':>6}  baseline  difference  {'95% interval':>18}  p-value"
    footing = f"paired bootstrap: {comparison['resamples']} resamples, seed {comparison['seed']}"
    return "\n".join([heading, *rows, "", footing])


def _figures(result: dict) -> str:
    if (found := result.get("comparison")) is None:
        return f"{result['score']:6.2f}"
    interval = "[{:+.2f}, {:+.2f}]".format(*found["interval"])
    return (
        f"{result['score']:6.2f}  {found['baseline_score']:8.2f}  {found['difference']:+10.2f}  "
        f"{interval:>18}  {found['p_value']:7.4f}"
    )
