"""The model card of a drafter folder."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass

from specdec.drafters.attached.checkpoint import StoredDrafter
from specdec.training.pipeline.distilled import Distilled
from specdec.version import VERSION


@dataclass(frozen=True)
class Provenance:
    # The name of the text, or of the distilled folder.
    data: str
    command: Sequence[str]
    updates: int
    # The trained drafter that it went on from, if any.
    start: str | None = None


def model_card(drafter: StoredDrafter, data: Distilled, origin: Provenance, figures: str) -> str:
    name, config, verifier = drafter.name, drafter.config, drafter.verifier.name
    usage = ["specdec", "generate", verifier, "--drafter", name]
    usage += drafter.task.flags if drafter.task else []
    start = f", starting from `{origin.start}`" if origin.start else ""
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
- **Data**: {data.lines:,} lines of `{origin.data}`, distilled to {data.output_tokens:,} tokens.
  The weights hold traces of that text.
- **Figures**: {figures}.

## Training

specdec {VERSION} made it in {origin.updates:,} updates{start}:

```sh
{shlex.join(origin.command)}
```
"""
