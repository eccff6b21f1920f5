"""Choose a shipped drafter to start from. The user's hold traces of other texts, so never those."""

from specdec.drafters.attached.checkpoint import StoredDrafter
from specdec.drafters.library import all_shipped
from specdec.loaders.fairseq.data_bin import digest
from specdec.loaders.hub import cached_folder
from specdec.loaders.opening import AnyCheckpoint


def related_start(verifier: AnyCheckpoint) -> str | None:
    vocabulary = digest(verifier.dictionaries())
    usable = [stored for stored in all_shipped() if stored.verifier.vocabulary == vocabulary]
    own = [stored for stored in usable if stored.verifier.is_related_to(verifier)]
    # Carrying a drafter over runs its verifier, which nobody has asked to download.
    others = [stored for stored in usable if _is_downloaded(stored)]
    others.sort(key=lambda stored: abs(stored.verifier.width - verifier.config.width))
    return next((stored.name for stored in [*own, *others]), None)


def _is_downloaded(stored: StoredDrafter) -> bool:
    folder = cached_folder(stored.verifier.name)
    return bool(folder and any(folder.glob("*.safetensors")))
