"""Choose a shipped drafter to start from. The user's hold traces of other texts, so never those."""

import logging
from collections.abc import Callable

from specdec.drafters.choice import open_attached
from specdec.drafters.library import all_shipped
from specdec.errors import SpecDecError
from specdec.loaders.fairseq.data_bin import digest
from specdec.loaders.identity import VerifierIdentity
from specdec.loaders.opening import AnyCheckpoint

logger = logging.getLogger(__name__)


def related_start(verifier: AnyCheckpoint, tell: Callable[[str], object]) -> str | None:
    """The verifier's own drafter, or else one that can be carried over to it."""
    vocabulary = digest(verifier.dictionaries())
    usable = [stored for stored in all_shipped() if stored.verifier.vocabulary == vocabulary]
    if own := next((each for each in usable if each.verifier.is_related_to(verifier)), None):
        return own.name
    # Carrying over runs the drafter's verifier, which may need a download. A small one serves as
    # well as a large one, and none is fetched that is larger than the user's model.
    smallest = min(usable, key=lambda stored: _size(stored.verifier), default=None)
    if not smallest or _size(smallest.verifier) > _size(VerifierIdentity.of(verifier)):
        return None
    tell(f"opening {smallest.verifier.name}, to carry its drafter over")
    try:
        open_attached(smallest.name, verifier)
    except SpecDecError as error:
        logger.warning("starting from random weights, which learn more slowly: %s", error)
        return None
    return smallest.name


def _size(verifier: VerifierIdentity) -> int:
    return verifier.width**2 * sum(verifier.layers)
