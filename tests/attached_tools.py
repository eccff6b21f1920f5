"""Attached drafters that are set up from data but not trained, which takes no fairseq."""

import torch
from tiny import SENTENCES

from specdec.engine.models import load_models, open_verifier
from specdec.engine.prepare import Preparer
from specdec.loaders.attached import StoredDrafter
from specdec.model.attached import AttachedConfig, AttachedModel
from specdec.options import Options
from specdec.text.inputs import Input
from specdec.training.attached.start import count_written_tokens, start_drafter
from specdec.training.attached.teacher import Teacher


class Untrained:
    def __init__(self, verifier, vocabulary_size=40, texts=SENTENCES[:6], **options):
        checkpoint = open_verifier(verifier)
        preparer = Preparer(checkpoint, Options(max_new_tokens=14, **options))
        self.rules = preparer.row_rules()
        sources = [preparer.prepare(Input("", text)).source for text in texts]
        loop = load_models(checkpoint, "none", "cpu", "float32", None).loop(preparer.options)
        rows = sorted(loop.run(sources, [self.rules] * len(sources)), key=lambda row: row.index)
        self.sources = [torch.tensor(source) for source in sources]
        self.targets = [torch.tensor(row.tokens[1:]) for row in rows]
        self.teacher = teacher = Teacher(checkpoint, self.rules.start_token)
        self.batch = teacher.batch(self.sources, self.targets, None)

        torch.manual_seed(0)
        sizes = {"width": 16, "layers": 2, "heads": 2, "feed_forward_width": 24, "glosses": 3}
        config = AttachedConfig(
            verifier_width=checkpoint.config.width,
            vocabulary_size=vocabulary_size,
            block_size=4,
            **sizes,
        )
        self.model = AttachedModel(config).eval()
        pairs = zip(map(teacher.in_output_ids, self.sources), self.targets, strict=True)
        counts = count_written_tokens(pairs, len(teacher.embedding))
        start_drafter(self.model, checkpoint, teacher.embedding, counts, self.batch)

    def save(self, folder):
        folder.mkdir(parents=True, exist_ok=True)
        model = self.model
        StoredDrafter("", model.config, self.teacher.identity, model.state_dict).write_folder(
            folder, "# A drafter\n"
        )
        return folder
