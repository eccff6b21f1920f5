"""The recipes' training: run or resume fairseq-train, and average the best checkpoints.

    train.py OUTPUT.pt [--dtype T] [--fine-tune MODEL.pt] -- FLAGS OF fairseq-train [';' ...]

The checkpoints go to the folder OUTPUT, and the log to OUTPUT.log too. Several trainings run one
after another, each in a fork, as imports take seconds.
"""

import argparse
import logging
import multiprocessing
import os
import signal
import sys
from importlib import import_module
from itertools import groupby
from pathlib import Path

# A process that has started CUDA cannot fork, and by default asking for a GPU starts it.
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"

import torch
from fairseq_cli.train import cli_main

from specdec.cli import average
from specdec.errors import SpecDecError
from specdec.kernels.linear import is_faster_in_bfloat16
from specdec.loaders.fairseq.stored import StoredModel
from specdec.options import FLOATS, flag
from specdec.training.checkpoints import repair_checkpoints

# The settings that decide what a Transformer's or BART's weights compute.
_OF_EACH_STACK = ("layers", "embed_dim", "ffn_embed_dim", "attention_heads")
_MODEL_SETTINGS = (
    *(
        f"{stack}_{name}"
        for stack in ("encoder", "decoder")
        for name in (*_OF_EACH_STACK, "normalize_before", "learned_pos")
    ),
    *("arch", "activation_fn", "max_source_positions", "max_target_positions"),
    *("share_all_embeddings", "share_decoder_input_output_embed", "layernorm_embedding"),
    *("no_scale_embedding", "no_token_positional_embeddings"),
)


def fine_tuning_flags(model: Path) -> list[str]:
    """fairseq builds the model from the flags, and takes only the weights from the file."""
    settings, words = StoredModel.read(model).settings, ["--finetune-from-model", str(model)]
    for name in filter(settings.get, _MODEL_SETTINGS):
        words += [flag(name)] if settings[name] is True else [flag(name), str(settings[name])]
    return words


def train(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("output", type=Path)
    parser.add_argument("--dtype", choices=FLOATS, default="float32", help="of the output")
    parser.add_argument("--fine-tune", type=Path, metavar="MODEL", help="a verifier to go on from")
    parser.add_argument("words", nargs="+", metavar="FLAG", help="for fairseq-train")
    flags = parser.parse_args(arguments)

    folder = flags.output.with_suffix("")
    words = [*flags.words, "--save-dir", str(folder)]
    if flags.fine_tune:
        words += fine_tuning_flags(flags.fine_tune)
    # Only the plugin's criteria have this flag.
    if "specdec" in words and not torch.cuda.device_count() and is_faster_in_bfloat16():
        words.append("--cpu-bf16")
    repair_checkpoints(folder)
    log = logging.FileHandler(flags.output.with_suffix(".log"))
    log.setFormatter(logging.getLogger().handlers[0].formatter)
    logging.getLogger().addHandler(log)
    sys.argv[1:] = words
    try:
        cli_main()
        flags.checkpoints = sorted(folder.glob("checkpoint.best_*.pt"))
        average.run(flags)
    except SpecDecError:  # a fork skips the plugin's hook, which words the error
        sys.excepthook(*sys.exc_info())
        sys.exit(2)


def main() -> None:
    import_module("torch._dynamo")  # every optimizer imports it
    for is_separator, arguments in groupby(sys.argv[1:], ";".__eq__):
        if not is_separator:
            fork = multiprocessing.get_context("fork").Process(target=train, args=[[*arguments]])
            fork.start()
            fork.join()
            if fork.exitcode == -signal.SIGKILL:
                sys.exit("error: training was killed, perhaps for lack of memory. Run it again")
            if fork.exitcode:
                sys.exit(1)


if __name__ == "__main__":
    main()
