"""Declare the plugin's flags, and turn fairseq's generation flags into our options.

A generation flag that the plugin cannot honour is refused, and never silently ignored.
"""

from dataclasses import field, fields, replace
from pkgutil import resolve_name
from typing import Any

from fairseq.dataclass.configs import GenerationConfig

from specdec.errors import SpecDecError, failing_as
from specdec.options import Options, flag

# `--beam` is always given, by its default. The others mean the same with any generator.
_FOR_ANY_GENERATOR = ("_name", "beam", "no_beamable_mm", "no_early_stop", "sacrebleu")
# The generation flags that the plugin accepts. It refuses any other that is not at its default.
_HONOURED = {
    *("max_len_a", "max_len_b", "min_len", "no_repeat_ngram_size", "prefix_size", "unkpen"),
    *("lenpen", "unnormalized", "print_step", "sampling", "no_seed_provided", "nbest"),
    *_FOR_ANY_GENERATOR,
}
# These are accepted only with --sampling.
_FOR_SAMPLING = {"sampling_topk", "sampling_topp", "temperature"}
_FOR_SCORING = {"score_reference", "print_alignment", "print_step", *_FOR_ANY_GENERATOR}


def described(default: Any, about: str, alias: str | None = None) -> Any:
    """A dataclass field that fairseq turns into a flag, with `about` as its help."""
    return field(default=default, metadata={"help": about, "argparse_alias": alias})


def unsupported(feature: str) -> SpecDecError:
    return SpecDecError(
        f"--task specdec does not support {feature}: for that, run the same fairseq command with "
        "--task translation, and without --user-dir and the drafter's flags"
    )


def named_rule(name: str | None) -> Any:
    """The function that `--acceptance` names. fairseq has imported `--user-dir` by now."""
    if name is None:
        return None
    problem = f"--acceptance takes MODULE:FUNCTION, and cannot import {name!r}"
    with failing_as(problem, ImportError, AttributeError, ValueError):
        return resolve_name(name)


def check_generation_flags(args: Any) -> GenerationConfig:
    """Refuse unsupported flags, and return them all, with defaults for any that `args` lacks."""
    given = {f.name: getattr(args, f.name, f.default) for f in fields(GenerationConfig)}
    flags = GenerationConfig(**given)
    for name, default in vars(GenerationConfig()).items():
        if given[name] == default or name in (_FOR_SCORING if flags.score_reference else _HONOURED):
            continue
        if flags.score_reference:
            raise SpecDecError(f"{flag(name)} has no use with --score-reference")
        if name not in _FOR_SAMPLING:
            raise unsupported(flag(name))
        if not flags.sampling:
            raise unsupported(f"{flag(name)} without --sampling")
    if flags.sampling and not flags.beam == flags.nbest > 0:
        raise SpecDecError("with --sampling, --beam and --nbest are both the number of samples")
    if not flags.temperature > 0:  # fairseq's scores are divided by it
        raise SpecDecError("--temperature must be above 0: for greedy output, leave out --sampling")
    if flags.no_repeat_ngram_size == 1:
        raise SpecDecError("--no-repeat-ngram-size 1 would ban EOS, which each output starts from")
    return flags


def with_search(options: Options, flags: GenerationConfig) -> Options:
    """For greedy decoding or beam search."""
    if flags.beam > 1 and options.lossy_rule:
        given = "--beta" if options.beta > 1 else "--acceptance"
        raise SpecDecError(
            f"{given} is for greedy decoding, and --beam is {flags.beam}: pass --beam 1"
        )
    options = replace(options, beam=flags.beam, nbest=flags.nbest)
    if not options.has_beams:
        return options
    length_penalty = 0.0 if flags.unnormalized else flags.lenpen
    # fairseq's generators return all their beams, and its commands print the first `--nbest`.
    return replace(options, nbest=flags.beam, length_penalty=length_penalty)


def with_sampling(
    options: Options, flags: GenerationConfig, lenience: float | None, seed: int
) -> Options:
    return replace(
        options,
        sample=True,
        temperature=flags.temperature,
        top_k=None if flags.sampling_topk <= 0 else flags.sampling_topk,
        top_p=None if flags.sampling_topp <= 0 else flags.sampling_topp,
        lenience=lenience,
        seed=None if flags.no_seed_provided else seed,
        num_samples=flags.beam,
    ).seeded()
