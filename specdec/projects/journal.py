"""Save each of the model's outputs as it ends, so that an interrupted run loses none."""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO, NamedTuple

from specdec.errors import failing_as
from specdec.io.reading import Input
from specdec.projects.record import json_line
from specdec.resuming.parts import Shard, claimed

if TYPE_CHECKING:  # these import torch, which `--help` must not wait for
    from specdec.job import Job
    from specdec.preprocess import Preprocessor


class _Saved(NamedTuple):
    token_ids: list[int]
    warnings: list[str]


class Journal(ExitStack):
    """Lives in a folder that is locked against a second run, from the first need on."""

    def __init__(self, folder: Path, output: str, shard: Shard, settings: str) -> None:
        super().__init__()
        self._folder, self._output, self._shard, self._settings = folder, output, shard, settings
        self._path = folder / f"{shard.rank}.jsonl"
        self._file: BinaryIO | None = None
        # The outputs that an interrupted run left, by a digest of their input.
        self._saved: dict[str, _Saved] = {}

    @property
    def is_claimed(self) -> bool:
        return self._file is not None

    def claim(self) -> BinaryIO:
        if self._file is None:
            if self._shard.world_size == 1:  # a catalog that is filled in place has no record
                self.callback(_remove_empty_folder, self._folder.parent)
            self.enter_context(claimed(self._folder, self._shard, Path(self._output)))
            with failing_as(f"cannot write to {self._folder}", OSError):
                for path in self._folder.glob("*.jsonl"):
                    self._read(path)
                self.callback(self._remove_if_empty)
                self._file = self.enter_context(open(self._path, "ab", 0, opener=_for_the_owner))  # noqa: SIM115
                self._file.write(b"\n" * bool(self._file.tell()))  # a kill may have cut a line
        return self._file

    def decode(
        self,
        decoder: Callable[[Preprocessor, list[Input]], Job],
        preprocessor: Preprocessor,
        inputs: list[Input],
    ) -> Iterator[_Saved]:
        file, options = self.claim(), preprocessor.options
        bans = options.no_repeat_ngram_size, options.suppress_tokens
        keys = [
            digest([self._settings, bans, given.target_lang or options.target_lang, given.text])
            for given in inputs
        ]
        found = {key: self._saved[key] for key in keys if key in self._saved}
        new = [(key, given) for key, given in zip(keys, inputs, strict=True) if key not in found]
        if new:
            for finished in decoder(preprocessor, [given for _, given in new]).as_finished():
                [result], key = finished.results(), new[finished.index][0]
                found[key] = _Saved(result.token_ids, list(result.warnings))
                with failing_as(f"cannot write {self._path}", OSError):
                    file.write(json_line([key, *found[key]]))
        return (found[key] for key in keys)

    def clear(self, is_last: bool = False) -> None:
        """Call this when the records hold all that was decoded."""
        if self._file and (is_last or not self._saved):
            self._file.truncate(0)
            # An interrupted run may have had more processes.
            for path in self._folder.glob("*.jsonl") if is_last else ():
                if path.stem.isdecimal() and int(path.stem) >= self._shard.world_size:
                    path.unlink(missing_ok=True)

    def _read(self, path: Path) -> None:
        with suppress(FileNotFoundError), path.open("rb") as file:
            for line in file:
                with suppress(ValueError, TypeError):
                    key, tokens, warnings = json.loads(line)
                    self._saved[key] = _Saved(tokens, warnings)

    def _remove_if_empty(self) -> None:
        with suppress(OSError):
            if not self._path.stat().st_size:
                self._path.unlink()


def digest(value: object) -> str:
    data = value if isinstance(value, bytes) else json.dumps(value, sort_keys=True).encode()
    return hashlib.sha256(data).hexdigest()[:20]


def _remove_empty_folder(path: Path) -> None:
    with suppress(OSError):
        path.rmdir()


def _for_the_owner(path: str, flags: int) -> int:
    """The journal mixes the text of all the sources, so it is as private as any can be."""
    return os.open(path, flags, 0o600)
