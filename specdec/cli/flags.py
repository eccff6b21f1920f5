"""The flags that the decoding commands share."""

from argparse import Action, ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable, Iterable
from dataclasses import fields
from typing import Any

from specdec.errors import SpecDecError
from specdec.options import DTYPES, TOKENIZERS, Options, TextFiles, check_threads, flag

# The flags that apply to text, and not to token ids.
TEXT_FLAGS = ("input", "valid", "encoding", *(field.name for field in fields(TextFiles)))
# Any other flag is None unless it is given.
_NOT_GIVEN = {"input": "-", "reference": []}
_USUAL_BATCH = "it suits the machine and the model"


def add_model_name(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a hub name, a folder or a fairseq .pt")
    add("--revision", metavar="REV", help="a hub model's branch, tag or commit (default: main)")


def add_file_flags(parser: ArgumentParser) -> None:
    add_model_name(parser)
    add = parser.add_argument
    add("-i", "--input", default="-", metavar="FILE", help="one example a line (default: stdin)")
    add("--encoding", metavar="NAME", help="of the input (default: UTF-8, or what its BOM says)")


def add_input_flags(parser: ArgumentParser) -> None:
    add_file_flags(parser)
    add_source_flags(parser)


def add_source_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("input").add_argument
    add("--prefix", metavar="TEXT", help="put before each source as it is, such as T5's task")
    add("--source-lang", metavar="CODE", help="an ISO code, such as en, or the model's own")
    add("--target-lang", metavar="CODE", help="likewise; for T5 it chooses the task prefix")
    add("--max-source-tokens", type=int, metavar="N", help="cut longer sources to this")
    add_fairseq_flags(parser)


def add_fairseq_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("fairseq checkpoints (default: found beside it)").add_argument
    add("--source-dict", metavar="FILE", help="the source's dictionary")
    add("--target-dict", metavar="FILE", help="the target's dictionary, if it is separate")
    add("--bpe-model", metavar="FILE", help="a sentencepiece, subword-nmt or GPT-2 model, or none")
    add("--tokenizer", choices=TOKENIZERS, help="default: moses with subword-nmt")


def add_generation_flags(parser: ArgumentParser, nbest: bool = False) -> None:
    """The drafter, and every option on how a source is read and decoded."""
    choices = "auto (default), copy, self, none, a drafter or a model"
    parser.add_argument("--drafter", metavar="NAME", help=choices)
    add_source_flags(parser)
    add_beam_flags(parser, nbest)
    add_sampling_flags(parser)
    add_decoding_flags(parser)


def add_decoding_flags(parser: ArgumentParser, batch_default: str = _USUAL_BATCH) -> None:
    add = parser.add_argument_group("speculation").add_argument
    add("--block-size", type=int, metavar="K", help="draft length (default: adaptive)")
    add("--beta", type=int, metavar="B", help="lossy above 1: accept draft tokens in the top B")
    add("--tau", type=float, metavar="T", help="and within T nats of the top one (default: 1)")
    add_model_flags(parser, batch_default)


def add_beam_flags(parser: ArgumentParser, nbest: bool = True) -> None:
    add = parser.add_argument_group("beam search").add_argument
    add("--beam", type=int, metavar="N", help="search with N beams (default: 1, greedy)")
    if nbest:
        add("--nbest", type=int, metavar="N", help="the N best outputs for each line (default: 1)")
    add(
        "--length-penalty",
        type=float,
        metavar="A",
        help="divide scores by length to the power A (default: the checkpoint's)",
    )
    add(
        "--early-stopping",
        type=_stopping,
        metavar="true|false|never",
        help="as in transformers (default: the checkpoint's)",
    )


def add_sampling_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("sampling").add_argument
    add("--sample", action="store_true", default=None, help="draw from the model's distribution")
    add("--temperature", type=float, metavar="T", help="default: 1; 0 is greedy")
    add("--top-k", type=int, metavar="K", help="keep the K likeliest tokens (default: all)")
    add("--top-p", type=float, metavar="P", help="nucleus sampling's threshold (default: 1)")
    add("--lenience", type=float, metavar="L", help="lossy below 1: a token may get up to p/L")
    add("--seed", type=int, metavar="N", help="to reproduce a run (default: a random one)")


def add_model_flags(
    parser: ArgumentParser, batch_default: str, dtype_default: str = "float32"
) -> None:
    add = parser.add_argument_group("logit rules (default: the checkpoint's)").add_argument
    add("--max-new-tokens", type=int, metavar="N", help="longest output, EOS included")
    add("--min-new-tokens", type=int, metavar="N", help="ban EOS until there are N tokens")
    add("--no-repeat-ngram-size", type=int, metavar="N", help="0 turns it off")
    add("--repetition-penalty", type=float, metavar="R", help="1 turns it off")
    add("--forced-bos-token-id", type=_token_or_none, metavar="ID", help="first token, or none")
    add("--forced-eos-token-id", type=_token_or_none, metavar="ID", help="at the limit, or none")
    add("--bad-words-ids", type=_tokens, nargs="*", metavar="ID,ID", help="banned sequences")
    add("--suppress-tokens", type=int, nargs="*", metavar="ID", help="banned everywhere")
    add("--begin-suppress-tokens", type=int, nargs="*", metavar="ID", help="banned at the start")

    add = add_hardware_flags(parser, dtype_default)
    add("--batch-size", type=int, metavar="N", help=f"requests at once (default: {batch_default})")
    add(
        "--batch-tokens",
        type=int,
        metavar="N",
        help="most source tokens at once; sets the memory budget",
    )


def add_hardware_flags(
    parser: ArgumentParser, dtype_default: str = "float32"
) -> Callable[..., Action]:
    """Returns the group's `add_argument`, for adding more flags."""
    add = parser.add_argument_group("hardware").add_argument
    add("--device", metavar="D", help="cpu, cuda or cuda:N (default: the GPU if there is one)")
    add("--dtype", choices=DTYPES, default="float32", help=f"default: {dtype_default}")
    add("--threads", type=int, metavar="N", help="CPU threads (default: the usable cores)")
    return add


def given_options(flags: Namespace) -> dict[str, Any]:
    named = ((field.name, vars(flags).get(field.name)) for field in fields(Options))
    return {name: value for name, value in named if value is not None}


def checked_options(flags: Namespace, **defaults: Any) -> Options:
    """`defaults` are the command's, for flags that are not given."""
    check_threads(flags.threads)
    return Options(**defaults | given_options(flags)).seeded()


def text_files(flags: Namespace) -> TextFiles:
    return TextFiles(**{field.name: vars(flags)[field.name] for field in fields(TextFiles)})


def refuse_flags(flags: Namespace, names: Iterable[str], reason: str) -> None:
    """Refuse the first of these flags that is given. `reason` goes on from the flag's name."""
    for name in names:
        if vars(flags).get(name) != _NOT_GIVEN.get(name):
            raise SpecDecError(f"{flag(name)} {reason}")


def _token_or_none(text: str) -> int | str:
    if text != "none" and not text.isdecimal():
        raise ArgumentTypeError(f"{text!r} is neither a token id nor none")
    return text if text == "none" else int(text)


def _stopping(text: str) -> bool | str:
    return {"true": True, "false": False}.get(text.lower(), text)


def _tokens(text: str) -> list[int]:
    if not all(part.isdecimal() for part in text.split(",")):
        raise ArgumentTypeError(f"{text!r} is not token ids joined by commas")
    return [int(part) for part in text.split(",")]
