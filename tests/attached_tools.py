"""Attached drafters that are initialised from data but not trained, so they need no fairseq."""

import torch
from tiny import SENTENCES

import specdec
from specdec.drafters.attached.checkpoint import StoredDrafter
from specdec.drafters.attached.model import AttachedConfig, AttachedModel
from specdec.drafters.attached.teacher import Teacher, count_generated_tokens, initialize_drafter
from specdec.io.reading import Input
from specdec.options import Options
from specdec.preprocess import Preprocessor


class Untrained:
    def __init__(self, verifier, vocabulary_size=40, texts=SENTENCES[:6], **options):
        generator = specdec.load(verifier, drafter="none", device="cpu")
        checkpoint = generator.checkpoint
        preprocessor = Preprocessor(checkpoint, Options(max_new_tokens=14, **options))
        self.task = preprocessor.task()
        self.rules = preprocessor.default_rules()
        requests = generator._engine.complete([preprocessor.request(Input("", t)) for t in texts])
        self.sources = [torch.tensor(request.source) for request in requests]
        self.targets = [torch.tensor(request.tokens[1:]) for request in requests]
        self.teacher = teacher = Teacher(checkpoint, self.rules.start_token)
        self.batch = teacher.batch(self.sources, self.targets, None)

        torch.manual_seed(0)
        sizes = {"width": 16, "layers": 2, "heads": 2, "feed_forward_width": 24, "glosses": 3}
        config = AttachedConfig(
            verifier_width=checkpoint.config.width,
            vocabulary_size=vocabulary_size,
            block_size=4,
            bigrams=50,
            **sizes,
        )
        self.model = AttachedModel(config).eval()
        pairs = zip(map(teacher.in_output_ids, self.sources), self.targets, strict=True)
        counts = count_generated_tokens(pairs, len(teacher.embedding))
        initialize_drafter(self.model, checkpoint, teacher.embedding, counts, self.batch)
        torch.nn.init.normal_(self.model.bigrams, std=0.03)

    def save(self, folder, with_task=True):
        folder.mkdir(parents=True, exist_ok=True)
        model, task = self.model, self.task if with_task else None
        stored = StoredDrafter("", model.config, self.teacher.identity, model.state_dict, task)
        stored.write_folder(folder, "# A drafter\n")
        return folder
