"""Score translations by calling the worker in COMET's environment."""

import json
import math
import os
import re
import subprocess
import sys
from pathlib import Path

from specdec.errors import SpecDecError, failing_as
from specdec.evaluation.comet.environment import SETUP_COMMAND, find_python, variables

DEFAULT_MODEL = "Unbabel/wmt22-comet-da"

_HUB_NAME = re.compile(r"\w[\w.-]*/[\w.-]+(?<!\.ckpt)")
_DAMAGED = f"COMET's environment is damaged, so run `{SETUP_COMMAND}`"


def score_examples(
    systems: list[list[str]], sources: list[str], references: list[str], model: str | None
) -> tuple[list[list[float]], str]:
    """Each system's scores, times 100, and their signature. The model is loaded once for all."""
    model = DEFAULT_MODEL if model is None else model
    # Strip each text, as comet-score does.
    examples = [
        [tuple(map(str.strip, texts)) for texts in zip(sources, outputs, references, strict=True)]
        for outputs in systems
    ]
    # An output that two systems share is scored once, so batching cannot make them differ on it.
    distinct = list(dict.fromkeys(example for system in examples for example in system))
    samples = [{"src": src, "mt": mt, "ref": ref} for src, mt, ref in distinct]
    reply = _ask({"model": _locate(model), "samples": samples, "progress": sys.stderr.isatty()})
    if len(reply["scores"]) != len(distinct) or not all(map(math.isfinite, reply["scores"])):
        raise SpecDecError(f"the COMET model {model} did not give a number for every example")
    scores = dict(zip(distinct, reply["scores"], strict=True))
    signature = f"nrefs:1|model:{model}|scale:100|unbabel-comet:{reply['version']}"
    return [[100 * scores[example] for example in system] for system in examples], signature


def _locate(model: str) -> str:
    """An absolute path or a hub name."""
    if os.path.exists(model):
        # Do not resolve links: in the hub's cache, they lead away from the model's hparams.yaml.
        return os.path.abspath(model)
    if not _HUB_NAME.fullmatch(model):
        raise SpecDecError(f"--comet-model {model!r} is neither a path that exists nor a hub name")
    return model


def _ask(request: dict) -> dict:
    # -I keeps the working folder and the worker's own folder off the import path.
    command = [find_python(), "-I", "-W", "ignore", Path(__file__).with_name("worker.py")]
    with failing_as(_DAMAGED, OSError):
        done = subprocess.run(
            list(map(str, command)),
            input=json.dumps(request).encode(),
            stdout=subprocess.PIPE,
            stderr=None if request["progress"] else subprocess.PIPE,
            env=variables(),
        )
    try:
        reply = json.loads(done.stdout)
    except ValueError:
        last_line = (done.stderr or b"").decode(errors="replace").strip().splitlines()[-1:]
        cause = ": ".join([f"exit code {done.returncode}", *last_line])
        raise SpecDecError(
            f"COMET stopped without an answer ({cause}): unless memory ran out, "
            f"run `{SETUP_COMMAND}`"
        ) from None
    if "error" in reply:
        raise SpecDecError(
            f"{_DAMAGED}: {reply['error']}" if "damaged" in reply else reply["error"]
        )
    return reply
