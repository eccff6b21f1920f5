"""The model card of a drafter folder."""

import shlex
from collections.abc import Sequence
from importlib.metadata import version

from specdec.loaders.attached import StoredDrafter
from specdec.options import flag
from specdec.training.pipeline.distilled import Distilled
from specdec.training.pipeline.trial import Trial

# What a user must pass again, for the drafter to meet the task that it learnt.
_TASK_OPTIONS = ("prefix", "source_lang", "target_lang")


def model_card(
    drafter: StoredDrafter,
    name: str,
    data: Distilled,
    origin: str,
    command: Sequence[str],
    fairseq_flags: Sequence[str],
    updates: int,
    trial: Trial,
    hardware: str,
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

- **Model**: {config.layers} layers of width {config.width}.
  It drafts up to {config.block_size} tokens in a row, from {config.vocabulary_size:,} frequent
  tokens and those of the source.
- **Data**: {data.lines:,} lines of {origin}, with the verifier's {data.tokens[1]:,} output tokens.
- **Figures**: {trial}; {hardware}.

## Training

specdec {version("specdec")} made it in {updates:,} updates:

```sh
{shlex.join(command)}
```

That ran `fairseq-train` with these flags:

```text
{shlex.join(fairseq_flags)}
```
"""
