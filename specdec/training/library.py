"""Name, list, add and remove the drafters in SPECDEC_HOME."""

import os
import re
import shutil
from collections.abc import Iterator
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import NamedTuple

from specdec.api import Generator
from specdec.drafters.attached.checkpoint import CARD, CONFIG, WEIGHTS, WORK, StoredDrafter
from specdec.drafters.choice import BUILT_IN, stored_attached
from specdec.drafters.library import folder_of, named_drafters, shipped_drafters, users_folder
from specdec.drafters.task import Task
from specdec.errors import SpecDecError, failing_as, option
from specdec.io.privacy import made_from
from specdec.loaders.identity import portable_name
from specdec.loaders.opening import AnyCheckpoint, open_verifier
from specdec.options import Options
from specdec.resuming.parts import Shard, claimed

_NAME = re.compile(r"\w[\w.+-]{0,99}")


def folder_for(checkpoint: AnyCheckpoint, task: Task) -> Path:
    """Where a new drafter goes, or where its unfinished run is: "t5-base.en-fr", say."""
    model = Path(portable_name(checkpoint.name))
    stem = model.stem if model.suffix == ".pt" else model.name
    base = _as_name(".".join(filter(None, [stem[:50], task.label(checkpoint.tasks)])))
    taken = {*named_drafters(), *BUILT_IN}
    names = (base if number == 1 else f"{base}.{number}" for number in count(1))
    return users_folder() / next(name for name in names if name not in taken)


def make_users_folder() -> None:
    """Only its owner may read it, as a drafter holds traces of its text."""
    with failing_as(f"cannot write to {users_folder()} (see SPECDEC_HOME)", OSError):
        users_folder().mkdir(0o700, parents=True, exist_ok=True)


class Entry(NamedTuple):
    name: str
    # "shipped", "yours", "unfinished" or "damaged".
    state: str
    verifier: str
    task: str


def listed() -> Iterator[Entry]:
    shipped, folders = shipped_drafters(), named_drafters()
    for name, folder in folders.items():
        try:
            if not (stored := StoredDrafter.find(name, folder)):
                raise SpecDecError("it is no drafter")
            stored.checked_tensors()
            state = "shipped" if shipped.get(name) == folder else "yours"
            yield Entry(name, state, stored.verifier.name, str(stored.task or Task()))
        except SpecDecError as error:
            yield Entry(name, "damaged", "-", f"({error})")
    for folder in sorted(users_folder().glob(f"*/{WORK}")):
        if (name := folder.parent.name) not in folders:
            yield Entry(name, "unfinished", "-", "(run its `specdec train` command again)")


def add(source: str, name: str | None, model: str | None, options: Options) -> str:
    """Copy a drafter in, and return its name. `options` give a task, if it has recorded none."""
    stored = stored_attached(source, "`drafters add`")
    place = folder_of(source) or Path(source).expanduser()
    name = name or _as_name(place.stem if place.is_file() else place.absolute().name)
    if not _NAME.fullmatch(name):
        raise SpecDecError("--name takes up to 100 letters, digits, dots, dashes and underscores")
    folder = users_folder() / name
    if name in {*named_drafters(), *BUILT_IN} or (folder / WORK).exists():
        raise SpecDecError(f"there is a drafter called {name} already: give another --name")
    if model or options != Options() or not stored.task:
        stored = replace(stored, task=_task(stored, model, options))
    stored = replace(stored, read_tensors=stored.checked_tensors().copy)
    with failing_as(f"cannot read {place / CARD}", OSError, ValueError):
        card = (place / CARD).read_text("utf-8") if (place / CARD).is_file() else f"# {name}\n"
    make_users_folder()
    sources = [os.stat(each) for each in (place, place / WEIGHTS) if each.exists()]
    with made_from(sources):
        with failing_as(f"cannot write to {folder}", OSError):
            folder.mkdir(exist_ok=True)
        stored.write_folder(folder, card)
    return name


def _task(stored: StoredDrafter, model: str | None, options: Options) -> Task:
    try:
        checkpoint = open_verifier(model or stored.verifier.name)
    except SpecDecError as error:
        if model:
            raise
        raise SpecDecError(
            f"to record its task, the verifier of {stored.name} must open: name it by --model "
            f"({error.message})"
        ) from error
    stored.verifier.check(checkpoint, stored.name)
    if options == Options() and stored.task:
        return stored.task
    task, tasks = Generator.open(checkpoint, "none", "cpu").task(options), checkpoint.tasks
    if not task.options and (tasks.reads_prefix or len(tasks.targets) > 1):
        raise SpecDecError(
            f"{stored.name} does not record its task: give the {option('target_lang')} or "
            f"{option('prefix')} that it was trained with"
        )
    return task


def remove(name: str) -> None:
    """Delete one of the user's drafters, even a damaged or an unfinished one."""
    folder = users_folder() / name
    if Path(name).name != name or name in ("", "..") or not os.path.isdir(folder):
        if name in shipped_drafters():
            raise SpecDecError(f"{name} ships with specdec, and cannot be removed")
        raise SpecDecError(f"{users_folder()} has no drafter called {name}")
    with failing_as(f"cannot remove {folder}", OSError):
        if folder.is_symlink():
            return folder.unlink()
        with claimed(folder / WORK, Shard(0, 1, 0), folder):  # refuses while a run writes there
            (folder / CONFIG).unlink(missing_ok=True)
        shutil.rmtree(folder)


def _as_name(text: str) -> str:
    return re.sub(r"[^\w.+-]+", "-", text).lstrip(".+-")[:90] or "drafter"
