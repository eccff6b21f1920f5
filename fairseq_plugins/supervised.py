"""fairseq-train as a child process of `specdec train`. It exits when its standard input closes.

A killed parent cannot stop its child, which would otherwise overwrite the next run's checkpoints.
"""

import os
import threading
from argparse import ArgumentParser

import torch
from fairseq_cli.train import cli_main


def _end_with_the_parent() -> None:
    os.read(0, 1)
    os._exit(1)


def _select_gpu() -> None:
    """Apply --device-id here, as fairseq honours it only in a run with several processes."""
    parser = ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--device-id", type=int)
    if index := parser.parse_known_args()[0].device_id:
        torch.cuda.set_device(index)


if __name__ == "__main__":
    threading.Thread(target=_end_with_the_parent, daemon=True).start()
    _select_gpu()
    cli_main()
