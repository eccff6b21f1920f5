"""fairseq-train, for `specdec train` to start. It ends when its standard input does.

A killed parent cannot stop its child, which would go on writing the next run's checkpoints.
"""

import os
import threading

from fairseq_cli.train import cli_main


def _end_with_the_parent() -> None:
    os.read(0, 1)
    os._exit(1)


if __name__ == "__main__":
    threading.Thread(target=_end_with_the_parent, daemon=True).start()
    cli_main()
