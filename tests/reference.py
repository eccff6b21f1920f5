"""transformers' greedy output, and what it means to equal it."""

from dataclasses import dataclass

import torch
import transformers

NEAR_TIE = 1e-3


@dataclass
class Expected:
    tokens: list
    text: str
    log_probs: list
    # For each step, the two best scores after the logit rules and their tokens.
    best_two: list


class Reference:
    def __init__(self, name):
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        self.model = transformers.AutoModelForSeq2SeqLM.from_pretrained(name, dtype=torch.float32)
        self.source_limit = getattr(self.model.config, "max_position_embeddings", 512)

    def greedy(self, text, **settings):
        inputs = self.tokenizer(
            text, return_tensors="pt", truncation=True, max_length=self.source_limit
        )
        output = self.model.generate(
            **inputs,
            num_beams=1,
            return_dict_in_generate=True,
            output_scores=True,
            output_logits=True,
            **settings,
        )
        tokens = output.sequences[0, 1:].tolist()
        steps = zip(output.logits, tokens, strict=True)
        return Expected(
            tokens,
            self.tokenizer.decode(tokens, skip_special_tokens=True),
            [logits[0].log_softmax(-1)[token].item() for logits, token in steps],
            [scores[0].topk(2) for scores in output.scores],
        )


def assert_greedy(result, expected):
    """Equal tokens and scores; or the first difference is a near-tie, and ours the runner-up."""
    for step, (ours, theirs) in enumerate(zip(result.token_ids, expected.tokens, strict=False)):
        if ours != theirs:
            scores, tokens = expected.best_two[step]
            assert ours == tokens[1], f"step {step}: {result.token_ids} != {expected.tokens}"
            assert scores[0] - scores[1] <= NEAR_TIE, f"step {step} is no near-tie"
            return
    assert result.token_ids == expected.tokens
    torch.testing.assert_close(result.log_probs, expected.log_probs, atol=2e-3, rtol=0)
