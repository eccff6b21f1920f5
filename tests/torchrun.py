"""Two processes on this machine, under the real torchrun."""

import os
import subprocess
import sys
from pathlib import Path

PROGRAMS = Path(sys.executable).parent


def in_two_processes(*arguments):
    launch = [PROGRAMS / "torchrun", "--standalone", "--local-addr", "127.0.0.1"]
    return subprocess.run(
        list(map(str, [*launch, "--nproc-per-node", 2, *arguments])),
        capture_output=True,
        text=True,
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
    )
