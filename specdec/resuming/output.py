"""The unfinished output of `specdec generate`: a folder beside it, with a file for each part."""

import hashlib
import json
import logging
import os
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, ClassVar

from specdec.errors import SpecDecError, failing_as
from specdec.io.privacy import allowed_mode, private_opener
from specdec.io.reading import Input
from specdec.io.records import check_same_run, file_digest, read_json, sampled_digest
from specdec.io.writing import LineWriter, partial_name
from specdec.loaders.fairseq.checkpoint import FairseqCheckpoint
from specdec.loaders.fairseq.data_bin import digest
from specdec.loaders.opening import AnyCheckpoint
from specdec.options import Options
from specdec.resuming.description import describe_decoding
from specdec.resuming.parts import LOCK, Part, PartsFolder, Shard

logger = logging.getLogger(__name__)

_LARGEST_PART = 2048
# A finished output records its run in this extended attribute.
_MARK = "user.specdec.v1"


class ResumableOutput:
    """Decides whether a run resumes an earlier run, and opens the folder of parts."""

    def __init__(self, output: str, shard: Shard, resume: bool) -> None:
        self._output, self._shard, self._resume = output, shard, resume
        self._target = target = Path(os.path.realpath(output))
        self.folder = target.with_name(os.fsdecode(os.fsencode(target.name)[:240]) + ".partial")
        self._record_file = self.folder / OutputFolder.RECORD
        self.inputs, self._input_digest = 0, hashlib.sha256()
        # A resumed run keeps its release's defaults: old ones cut long sources and used `copy`.
        earlier = self._earlier_run()
        self.cuts = earlier.get("format_version") in (1, 2)
        is_copy = earlier.get("run", {}).get("--drafter") == "copy"
        self.default_drafter = "copy" if is_copy else "auto"

    def add_input(self, given: Input) -> None:
        """Add every input before `open`: a run resumes only with the same inputs."""
        self.inputs += 1
        fields = [given.text, given.source_lang, given.target_lang]
        # An absent target prefix is not hashed, so that runs from older releases still resume.
        fields += [] if given.target_prefix is None else [given.target_prefix]
        self._input_digest.update(ascii(fields).encode())

    def open(
        self, checkpoint: AnyCheckpoint, options: Options, drafter: str, **settings: Any
    ) -> "OutputFolder | None":
        """Returns None if an earlier run finished the output. Call this with the folder claimed.

        `settings` are the other flags that decide the output.
        """
        resumes, earlier = self._resumes(), self._earlier_run()
        digest_files = file_digest if earlier.get("format_version") == 1 else sampled_digest
        run = describe_decoding(checkpoint, options, drafter, digest_files, **settings)
        if isinstance(checkpoint, FairseqCheckpoint):
            run["dictionary"] = digest(checkpoint.dictionaries())
        if "--drafter" in run and (weights := sorted(Path(drafter).glob("*.safetensors"))):
            run["--drafter"] = digest_files(weights)
        run["input"] = self._input_digest.hexdigest()
        if self._resume and not self._record_file.exists():
            if earlier:
                check_same_run(Path(self._output), earlier["run"], run, "leave out --resume")
                return None
            logger.warning(
                "there is no %s to resume, so this starts from the first line", self.folder
            )
        if not resumes and self._record_file.exists():
            self._start_afresh()
        return OutputFolder(self.folder, self._output, self.inputs, options, run, self._shard)

    def _resumes(self) -> bool:
        # Under torchrun, an earlier run's lines look like another process's, so always resume.
        return self._shard.world_size > 1 or (self._resume and _has_lines(self.folder))

    def _earlier_run(self) -> dict[str, Any]:
        """The record of the run that is being resumed, or {}.

        A finished output names its run only if its file system keeps extended attributes.
        """
        if self._record_file.exists():
            if not self._resumes():
                return {}
            record = read_json(self._record_file)
            if not (isinstance(record.get("run"), dict) and "seed" in record):
                raise SpecDecError(f"{self._record_file} is damaged: leave out --resume")
            return record
        with suppress(AttributeError, OSError, ValueError, KeyError):
            mark = json.loads(os.getxattr(self._output, _MARK))
            if self._resume and mark["stamp"] == _stamp(self._output):
                return {"run": mark["run"], "format_version": mark.get("format_version", 1)}
        return {}

    def _start_afresh(self) -> None:
        """Empty an earlier run's folder. Its lines may be days of work, so they are moved aside."""
        folder = self.folder
        with failing_as(f"cannot write to {folder}", OSError):
            files = [path for path in folder.iterdir() if not path.name.startswith(LOCK)]
            files.sort(key=lambda path: path == self._record_file)  # the record goes last
            if not _has_lines(folder):
                for path in files:
                    path.unlink()
                return
            aside = partial_name(self._target)
            aside.mkdir(folder.stat().st_mode & allowed_mode(aside))
            for path in files:
                path.rename(aside / path.name)
        logger.warning(
            "starting again, as --resume is not given. The earlier run's lines are in %s: "
            "to go on with those, put that folder in the place of %s",
            aside,
            folder.name,
        )


def _has_lines(folder: Path) -> bool:
    return any(path.stat().st_size for path in folder.glob("lines.*"))


def _stamp(output: str) -> list[int]:
    status = os.stat(output)
    return [status.st_size, status.st_mtime_ns]


class OutputFolder(PartsFolder):
    RECORD = "generate.json"
    # Up to version 2, a run cuts long sources unasked. Version 1's digests cover whole files.
    FORMAT: ClassVar = {"format": "specdec-generate", "format_version": 3}
    ADVICE = "delete it"

    def __init__(
        self,
        path: Path,
        output: str,
        inputs: int,
        options: Options,
        run: Mapping[str, Any],
        shard: Shard,
    ) -> None:
        self._output, self._lines_each, self._shard = output, options.outputs_each, shard
        part_size = max(min(-(-inputs // shard.world_size), _LARGEST_PART), 1)
        super().__init__(path, {"lines": inputs}, run, part_size, {"seed": options.seed})

    @contextmanager
    def working(self) -> Iterator[None]:
        """If the block fails, say how to resume, or delete the folder if it holds no lines."""
        try:
            yield
        except BaseException:
            if _has_lines(self.path):
                logger.warning("the unfinished output is in %s: go on with --resume", self.path)
            elif self._shard.world_size == 1:
                self._clean_up()
            raise

    def left_of(self, part: Part) -> range:
        """The part's inputs that have no output yet. A half-written output is dropped."""
        path = self._unfinished(part)
        with failing_as(f"cannot write {path}", OSError):
            # After a power cut, a file can end in zeros.
            written = path.read_bytes().partition(b"\0")[0] if path.exists() else b""
            lines = written.split(b"\n")[:-1]
            done = min(len(lines) // self._lines_each, len(part.examples))
            if path.exists():
                os.truncate(path, sum(len(line) + 1 for line in lines[: done * self._lines_each]))
        return part.examples[done:]

    @contextmanager
    def appending(self, part: Part) -> Iterator[Callable[[str], None]]:
        """Yield a function that writes a line. The part is finished if the block raises nothing."""
        path = self._unfinished(part)
        with failing_as(f"cannot write {path}", OSError):
            with open(path, "ab", opener=private_opener) as file:

                def write(line: str) -> None:
                    file.write(line.encode() + b"\n")
                    file.flush()

                yield write
                os.fsync(file.fileno())
            # Windows cannot rename an open file.
            path.replace(self._finished(part))

    def _is_whole(self, part: Part) -> bool:
        path, lines = self._finished(part), len(part.examples) * self._lines_each
        return path.exists() and path.read_bytes().count(b"\n") == lines

    def _join(self) -> None:
        with LineWriter(self._output) as writer:
            for part in self.parts:
                text = self._finished(part).read_bytes().decode(errors="replace")
                writer.write(text.removesuffix("\n"))
        mark = {key: self.record[key] for key in ("run", "format_version")}
        mark["stamp"] = _stamp(self._output)
        with suppress(AttributeError, OSError):
            os.setxattr(self._output, _MARK, json.dumps(mark).encode())

    def _clean_up(self) -> None:
        # Delete the record last: without it, leftover parts would look like the user's files.
        for path in self.path.glob("lines.*"):
            path.unlink()
        shutil.rmtree(self.path, ignore_errors=True)

    def _finished(self, part: Part) -> Path:
        return self.path / f"lines.{part.examples.start + 1}"

    def _unfinished(self, part: Part) -> Path:
        return self.path / f"lines.{part.examples.start + 1}.unfinished"
