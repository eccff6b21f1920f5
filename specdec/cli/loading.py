"""Load an engine as a command's flags say."""

from argparse import Namespace

from specdec.drafters.choice import choose_drafter
from specdec.engine.engine import Engine
from specdec.loaders.opening import AnyCheckpoint, warn_of_unapplied_settings
from specdec.model.backend import Backend
from specdec.options import Options


def load_engine(flags: Namespace, checkpoint: AnyCheckpoint, options: Options) -> Engine:
    backend = Backend.choose(flags.device, flags.dtype)
    drafter = choose_drafter("auto" if flags.drafter is None else flags.drafter, checkpoint)
    drafter.check(options)
    engine = Engine.load(checkpoint, drafter, backend, flags.threads)
    warn_of_unapplied_settings(checkpoint, options)
    return engine
