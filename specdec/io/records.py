"""JSON records and digests of what a run started with, so that only the same run resumes it."""

import hashlib
import json
import zipfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from specdec.errors import SpecDecError, failing_as
from specdec.io.writing import replacing

_PIECES, _PIECE_BYTES = 2048, 4096


def file_digest(paths: Iterable[Path]) -> str:
    digest = hashlib.sha256()
    for path in paths:
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()


def sampled_digest(paths: Iterable[Path]) -> str:
    """Hash each file's size and evenly spaced pieces of it, which is fast even for gigabytes.

    Small files are read whole. The hash tells models apart, but may miss damage.
    """
    digest = hashlib.sha256()
    for path in paths:
        size = path.stat().st_size
        digest.update(size.to_bytes(8))
        with path.open("rb") as file:
            for start in range(0, size, max(size // _PIECES, _PIECE_BYTES)):
                file.seek(start)
                digest.update(file.read(_PIECE_BYTES))
    return digest.hexdigest()


def read_json(path: Path, missing_ok: bool = False) -> dict[str, Any]:
    if missing_ok and not path.exists():
        return {}
    with failing_as(f"cannot read {path}", OSError, ValueError):
        content = json.loads(path.read_bytes())
    if not isinstance(content, dict):
        raise SpecDecError(f"cannot read {path}: it is not a JSON object")
    return content


def is_whole_zip(path: Path) -> bool:
    """Whether the file exists and matches its checksums. PyTorch and NumPy save zip files."""
    try:
        with zipfile.ZipFile(path) as archive:
            # PyTorch can be told to save no checksums, and then it stores 0.
            return not any(each.CRC for each in archive.infolist()) or archive.testzip() is None
    except Exception:  # damage shows in many ways
        return False


def write_json(path: Path, record: Mapping[str, Any]) -> None:
    with replacing(path) as file:
        file.write(json.dumps(record, indent=2).encode() + b"\n")


def check_same_run(
    folder: Path, stored: object, run: Mapping[str, Any], advice: str = "give a new folder"
) -> None:
    if not isinstance(stored, dict):
        raise SpecDecError(f"the record of the run in {folder} is damaged: {advice}")
    wanted = json.loads(json.dumps(run))
    if changed := sorted(k for k in stored | wanted if stored.get(k) != wanted.get(k)):
        # Name the cause first: another model or option also changes the other entries.
        changed.sort(key=lambda name: (name != "model", name == "--drafter"))
        raise SpecDecError(
            f"{folder} holds a run with another {changed[0]}: go on with the same one, or {advice}"
        )
