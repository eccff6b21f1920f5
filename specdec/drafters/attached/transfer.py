"""Carry a trained attached drafter over to another verifier with the same vocabulary.

Only the drafter's four projections and its lens touch the verifier's vectors. The rest, which knows
the language and how to follow a source, stays as it is.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from specdec.drafters.attached.model import AttachedModel, Projection, token_vectors
from specdec.drafters.attached.teacher import Teacher, fit_to_verifier, ridge_regression
from specdec.loaders.opening import AnyCheckpoint


@torch.no_grad()
def transferred(
    trained: AttachedModel,
    former: AnyCheckpoint,
    teacher: Teacher,
    sources: Sequence[Tensor],
    targets: Sequence[Tensor],
    states: Sequence[Tensor] | None,
) -> AttachedModel:
    """A copy for `teacher`, whose projections give about what the trained ones gave for `former`.

    The last three arguments are a sample of the data, as `Teacher.batch` takes it.
    """
    config = replace(trained.config, verifier_width=teacher.embedding.shape[1])
    model = AttachedModel(config, trained.dropout)
    refitted = [name for name, part in model.named_children() if isinstance(part, Projection)]
    tensors = trained.state_dict().items()
    kept = {key: t for key, t in tensors if key.split(".")[0] not in ("lens", *refitted)}
    model.load_state_dict(kept, strict=False)

    former_teacher = Teacher(former, teacher.start_token)
    old, new = former_teacher.batch(sources, targets, None), teacher.batch(sources, targets, states)
    fit_to_verifier(model, teacher.checkpoint, teacher.embedding, new)
    _imitate(model.encoder_input, new.encoder_states, trained.encoder_input(old.encoder_states))
    _imitate(model.decoder_input, new.decoder_states, trained.decoder_input(old.decoder_states))
    # The sample's tokens are there to give the frequent ones more weight.
    tokens = torch.cat([model.vocabulary, new.source, new.target])
    before, after = (token_vectors(each.embedding, tokens) for each in (former_teacher, teacher))
    _imitate(model.token_input, after, trained.token_input(before))
    _imitate(model.token_output, after, trained.token_output(before))
    return model


def _imitate(projection: Projection, inputs: Tensor, outputs: Tensor) -> None:
    """Fit it to map [tokens, verifier width] inputs to [tokens, width] outputs."""
    projection.linear.weight.copy_(ridge_regression(projection.standardized(inputs), outputs).T)
