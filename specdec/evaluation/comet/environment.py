"""Make COMET's virtual environment, and find it again."""

import os
import shutil
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

from filelock import FileLock, Timeout

from specdec.errors import SpecDecError, failing_as

SETUP_COMMAND = "specdec setup comet"
FOLDER_VARIABLE = "SPECDEC_COMET_ENV"
_REQUIREMENTS = (
    "unbabel-comet==2.2.7",
    # COMET and its torchmetrics import pkg_resources, which later releases drop.
    "setuptools<81",
    # Later releases need a newer protobuf than COMET allows.
    "sentencepiece<0.2.2",
)
# COMET pins NumPy 1, which has no build for a later Python.
_PYTHONS = ("3.11", "3.12")
# This file is created first. It marks the folder as ours, and no other folder is ever emptied.
_CLAIM = "specdec-comet.started"
# This file is created last. If it is missing, the set-up was interrupted.
_READY = "specdec-comet.ready"


def folder() -> Path:
    if chosen := os.environ.get(FOLDER_VARIABLE):
        return Path(chosen).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "specdec" / "comet"


def is_installed() -> bool:
    return (folder() / _READY).exists() and _python(folder()).exists()


def find_python() -> Path:
    root = folder()
    if not is_installed():
        state = "incomplete" if (root / _CLAIM).exists() else "missing"
        raise SpecDecError(f"COMET's environment in {root} is {state}: run `{SETUP_COMMAND}`")
    return _python(root)


def variables() -> dict[str, str]:
    """Our environment variables, without those that would put our packages on COMET's path."""
    return {k: v for k, v in os.environ.items() if k not in ("PYTHONPATH", "PYTHONHOME")}


def install(base_python: str | None = None) -> Path:
    """Build the environment from scratch, which also repairs a damaged one."""
    root, base = folder(), base_python or sys.executable
    _check_python(base)
    with failing_as(f"cannot set up COMET in {root}", OSError):
        root.mkdir(parents=True, exist_ok=True)
        if any(root.iterdir()) and not (root / _CLAIM).exists():
            raise SpecDecError(f"{root} holds other files: set {FOLDER_VARIABLE} to a new folder")
        (root / _CLAIM).touch()
        try:
            with FileLock(root / "running.lock", timeout=0):
                _build(root, base)
        except Timeout:
            raise SpecDecError(f"another `{SETUP_COMMAND}` is at work in {root}") from None
    return root


def _build(root: Path, base: str) -> None:
    (root / _READY).unlink(missing_ok=True)
    if (root / "venv").exists():
        shutil.rmtree(root / "venv")
    python = str(_python(root))
    # Use our own version of torch, which runs here. Drop a label such as +cpu: indexes reject it.
    torch = f"torch=={version('torch').partition('+')[0]}"
    steps = {
        "make a virtual environment": [base, "-m", "venv", str(root / "venv")],
        "install COMET": [python, "-m", "pip", "install", torch, *_REQUIREMENTS],
        "import COMET": [python, "-I", "-W", "ignore", "-c", "import comet"],
    }
    for aim, command in steps.items():
        if subprocess.run(command, env=variables(), stdin=subprocess.DEVNULL).returncode:
            raise SpecDecError(f"could not {aim} (see above): fix that and run `{SETUP_COMMAND}`")
    (root / _READY).touch()


def _check_python(python: str) -> None:
    program = "import sys; print('%d.%d' % sys.version_info[:2])"
    with failing_as(f"cannot run {python}", OSError, subprocess.CalledProcessError):
        found = subprocess.check_output([python, "-c", program], text=True, env=variables()).strip()
    if found not in _PYTHONS:
        raise SpecDecError(
            f"COMET needs Python {' or '.join(_PYTHONS)}, and {python} is {found}: "
            f"name another, as in `{SETUP_COMMAND} --python python{_PYTHONS[-1]}`"
        )


def _python(root: Path) -> Path:
    return root / "venv" / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
