"""The trained drafters that are found by name: those that ship, and the user's in SPECDEC_HOME."""

import logging
import os
from dataclasses import replace
from glob import glob
from pathlib import Path

from platformdirs import user_data_path

from specdec.drafters.attached.checkpoint import CONFIG, StoredDrafter
from specdec.errors import SpecDecError
from specdec.loaders.identity import VerifierIdentity
from specdec.loaders.opening import AnyCheckpoint

logger = logging.getLogger(__name__)

# Where the shipped drafters are: in an installed wheel, and in a checkout.
_SHIPPED = [folder / "checkpoints" for folder in Path(__file__).parents[1:3]]


def users_folder() -> Path:
    """It has a folder for each of the user's drafters. It need not exist."""
    home = os.environ.get("SPECDEC_HOME") or user_data_path("specdec", appauthor=False)
    return Path(os.path.expanduser(home)) / "drafters"


def shipped_drafters() -> dict[str, Path]:
    return _drafters_in(next((folder for folder in _SHIPPED if folder.is_dir()), _SHIPPED[0]))


def users_drafters() -> dict[str, Path]:
    return _drafters_in(users_folder())


def named_drafters() -> dict[str, Path]:
    return shipped_drafters() | users_drafters()


def folder_of(name: str) -> Path | None:
    """The folder of the drafter with this name. A path that exists comes before such a name."""
    return None if os.path.exists(name) else named_drafters().get(name)


def all_shipped() -> list[StoredDrafter]:
    shipped = (StoredDrafter.find(name, folder) for name, folder in shipped_drafters().items())
    return [stored for stored in shipped if stored]


def drafters_for(verifier: AnyCheckpoint) -> list[StoredDrafter]:
    """Those of this verifier, or of one that shares its origin. The likeliest to pay are first."""
    shipped = [stored for stored in all_shipped() if stored.verifier.is_related_to(verifier)]
    return [*users_drafters_for(verifier), *shipped]


def users_drafters_for(verifier: AnyCheckpoint) -> list[StoredDrafter]:
    """The verifier's own come before its relatives', and newer ones before older ones.

    Their weights are read now, as a drafter may be removed while a server runs.
    """
    found: list[tuple[float, StoredDrafter]] = []
    for name, folder in users_drafters().items():
        try:
            stored = StoredDrafter.find(name, folder)
            if stored and stored.verifier.is_related_to(verifier):
                tensors = stored.checked_tensors(verifier.config.decoder.vocab_size)
                written = os.path.getmtime(folder / CONFIG)
                found.append((written, replace(stored, read_tensors=tensors.copy)))
        except (OSError, SpecDecError) as error:  # nobody named it, so it must not stop a run
            logger.warning("the drafter %s is left out: %s", name, error)
    if len(found) > 1:
        own = VerifierIdentity.of(verifier)
        found.sort(key=lambda each: (each[1].verifier.is_same(own), each[0]), reverse=True)
    return [stored for _, stored in found]


def _drafters_in(folder: Path) -> dict[str, Path]:
    # Unlike Path.glob, this passes over a folder that may not be read.
    configs = sorted(glob(os.path.join("*", CONFIG), root_dir=folder))
    return {name: folder / name for name in map(os.path.dirname, configs)}
