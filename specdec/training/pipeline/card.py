"""The model card of a drafter folder."""

import shlex
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass

from specdec.drafters.attached.checkpoint import StoredDrafter
from specdec.options import flag
from specdec.training.pipeline.trainer import Distilled
from specdec.version import VERSION

# These options select the task that the drafter learned, so the card's example repeats them.
_TASK_OPTIONS = ("prefix", "source_lang", "target_lang")


@dataclass(frozen=True)
class Provenance:
    # The name of the text, or of the distilled folder.
    data: str
    command: Sequence[str]
    fairseq_flags: Sequence[str]


def model_card(
    name: str,
    drafter: StoredDrafter,
    data: Distilled,
    origin: Provenance,
    updates: int,
    figures: str,
) -> str:
    config, verifier = drafter.config, drafter.verifier.name
    usage = ["specdec", "generate", verifier, "--drafter", name]
    for option in _TASK_OPTIONS:
        if value := getattr(data.options, option):
            usage += [flag(option), value]
    return f"""---
library_name: specdec
tags: [speculative-decoding]
---

# {name}

An attached Spec-Drafter for `{verifier}`. It makes no text of its own: it guesses the
verifier's, and under strict acceptance the output stays that of greedy decoding.

```sh
{shlex.join(usage)}
```

- **Model**: {config.layers} layers of width {config.width}; drafts {config.block_size} tokens deep.
- **Vocabulary**: {config.vocabulary_size:,} frequent tokens, and those of the source.
- **Data**: {data.lines:,} lines of `{origin.data}`, distilled to {data.tokens[1]:,} tokens.
- **Figures**: {figures}.

## Training

specdec {VERSION} made it in {updates:,} updates:

```sh
{shlex.join(origin.command)}
```

That ran `fairseq-train` with these flags:

```text
{textwrap.fill(shlex.join(origin.fairseq_flags), 100, break_on_hyphens=False)}
```
"""
