"""fairseq-train, for `specdec train` to start. It ends when its standard input does.

A killed parent cannot stop its child, which would go on writing the next run's checkpoints.
"""

import os
import threading
from argparse import ArgumentParser

import torch
from fairseq_cli.train import cli_main


def _end_with_the_parent() -> None:
    os.read(0, 1)
    os._exit(1)


def _take_the_gpu() -> None:
    """fairseq heeds --device-id only as one process of several."""
    parser = ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--device-id", type=int)
    if index := parser.parse_known_args()[0].device_id:
        torch.cuda.set_device(index)


if __name__ == "__main__":
    threading.Thread(target=_end_with_the_parent, daemon=True).start()
    _take_the_gpu()
    cli_main()
