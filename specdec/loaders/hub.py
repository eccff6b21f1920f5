"""Find a Hugging Face checkpoint's files: in a folder, or in one commit on the hub."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from huggingface_hub import (
    get_hf_file_metadata,
    hf_hub_download,
    hf_hub_url,
    try_to_load_from_cache,
)
from huggingface_hub.errors import HfHubHTTPError, HFValidationError, RemoteEntryNotFoundError
from huggingface_hub.utils.tqdm import are_progress_bars_disabled, tqdm

from specdec.errors import SpecDecError, failing_as, first_line, option
from specdec.io.records import read_json

# The "format" in a drafter folder's config.json.
DRAFTER_FORMAT = "specdec-drafter"
ADAPTER_CONFIG = "adapter_config.json"
SMALL_FILES = ["*.json", "*.model", "*.spm", "*.txt"]
# The usual name of the weights file, and a pattern that also matches its shards.
_WEIGHT_FORMATS = {
    "model.safetensors": "model*.safetensors",
    "pytorch_model.bin": "pytorch_model*.bin",
}
# A model that is in the cache is used as it is, if the hub takes longer than this to answer.
_HUB_SECONDS = 3
_REQUEST_ID = re.compile(r"\((Request ID|Amz CF ID).*?\)")


class _DownloadBar(tqdm):
    """A progress bar that appears only on a terminal, and only if the download is slow."""

    def __init__(self, *args: Any, **settings: Any) -> None:
        hidden = True if are_progress_bars_disabled() else None
        super().__init__(*args, **{**settings, "disable": hidden, "delay": 1, "leave": False})


class Snapshot:
    """A model's files. Files from the hub all come from one commit, even if fetched later."""

    def __init__(self, name: str, patterns: list[str], revision: str | None = None) -> None:
        """Fetch the files that match `patterns`. `revision` is a branch, a tag or a commit."""
        self.name, self.folder = name, Path(name).expanduser()
        self.commit: str | None = None
        if name and self.folder.is_dir():
            if revision is not None:
                raise SpecDecError(f"{option('revision')} is for hub names, and {name} is a folder")
            return
        with _asking_the_hub(name, revision):
            cached = cached_folder(name, revision)
            commit = cached and _newest_commit(name, revision)
            if cached and not commit and any(any(cached.glob(each)) for each in patterns):
                self.folder, self.commit = cached, cached.name
                return
            is_new = not cached or commit != cached.name
            self.commit = _download_config(name, revision) if is_new else str(commit)
        self.fetch(patterns)

    def fetch(self, patterns: list[str]) -> None:
        if self.commit:
            from huggingface_hub import snapshot_download  # it takes 0.2 s to import

            with _asking_the_hub(self.name, None):
                folder = snapshot_download(
                    self.name,
                    revision=self.commit,
                    allow_patterns=patterns,
                    ignore_patterns=["*/*"],
                    tqdm_class=_DownloadBar,
                )
            self.folder = Path(folder)

    def file(self, name: str) -> Path:
        """The file's path, which does not exist if the model has no such file."""
        if not (self.folder / name).exists():
            self.fetch([name])
        return self.folder / name

    def weight_paths(self) -> list[Path]:
        # A format that is at hand goes first, so that a cached model loads without the hub.
        at_hand = [file for file, own in _WEIGHT_FORMATS.items() if any(self.folder.glob(own))]
        for filename in dict.fromkeys([*at_hand, *_WEIGHT_FORMATS]):
            whole, index = self.folder / filename, self.folder / f"{filename}.index.json"
            if not (whole.exists() or index.exists()):
                self.fetch([whole.name, index.name])
            if whole.exists():
                return [whole]
            if index.exists():
                with failing_as(f"{index} is damaged", AttributeError, KeyError, TypeError):
                    shards = sorted(set(read_json(index)["weight_map"].values()))
                    if missing := [each for each in shards if not (self.folder / each).exists()]:
                        self.fetch(missing)
                    return [self.folder / shard for shard in shards]
        raise SpecDecError(f"{self.name} has no weights: it lacks {' and '.join(_WEIGHT_FORMATS)}")


@contextmanager
def _asking_the_hub(name: str, revision: str | None) -> Iterator[None]:
    try:
        yield
    except HFValidationError:
        raise SpecDecError(f"no model at {name!r}: there is no such folder") from None
    except Exception as error:  # the hub's HTTP client has no stable exception types
        is_explained = isinstance(error, HfHubHTTPError)
        cause = _REQUEST_ID.sub("", str(error)) if is_explained else first_line(error)
        wanted = "it" if revision is None else f"its revision {revision!r}"
        raise SpecDecError(
            f"no model at {name!r}: it is not a folder, and the Hugging Face hub did not "
            f"supply {wanted} ({' '.join(cause.split())})"
        ) from error


def cached_folder(name: str, revision: str | None = None) -> Path | None:
    """Where the hub's cache has this model, if it does."""
    with suppress(HFValidationError):
        for file in ("config.json", ADAPTER_CONFIG):
            if isinstance(path := try_to_load_from_cache(name, file, revision=revision), str):
                return Path(path).parent
    return None


def _newest_commit(name: str, revision: str | None) -> str | None:
    """The revision's commit, or None if the hub does not answer in time."""
    try:
        url = hf_hub_url(name, "config.json", revision=revision)
        return get_hf_file_metadata(url, timeout=_HUB_SECONDS).commit_hash
    except HfHubHTTPError as error:  # the reply names the commit even if the file is missing
        return error.response.headers.get("x-repo-commit")
    except Exception:
        return None


def _download_config(name: str, revision: str | None) -> str:
    """Returns the commit. transformers resolves it the same way, so both use one snapshot."""
    try:
        config = hf_hub_download(name, "config.json", revision=revision, tqdm_class=_DownloadBar)
    except RemoteEntryNotFoundError as error:
        try:
            config = hf_hub_download(
                name, ADAPTER_CONFIG, revision=revision, tqdm_class=_DownloadBar
            )
        except RemoteEntryNotFoundError:
            raise error from None
    return Path(config).parent.name
