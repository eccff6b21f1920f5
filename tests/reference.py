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
        self.source_limit = getattr(self.model.config, "max_position_embeddings", 4096)

    def _inputs(self, text):
        return self.tokenizer(
            text, return_tensors="pt", truncation=True, max_length=self.source_limit
        )

    def as_prompt(self, tokens):
        return torch.tensor([[self.model.generation_config.decoder_start_token_id, *tokens]])

    def beams(self, text, count, **settings):
        """Each output's tokens and score, the best first."""
        output = self.model.generate(
            **self._inputs(text),
            num_beams=count,
            num_return_sequences=count,
            return_dict_in_generate=True,
            output_scores=True,
            **settings,
        )
        lengths = (output.beam_indices >= 0).sum(dim=1)
        tokens = [row[1 : 1 + n].tolist() for row, n in zip(output.sequences, lengths, strict=True)]
        return list(zip(tokens, output.sequences_scores.tolist(), strict=True))

    def greedy(self, text, **settings):
        output = self.model.generate(
            **self._inputs(text),
            num_beams=1,
            return_dict_in_generate=True,
            output_scores=True,
            output_logits=True,
            **settings,
        )
        tokens = output.sequences[0, 1:].tolist()
        steps = zip(output.logits, tokens[-len(output.logits) :], strict=True)
        return Expected(
            tokens,
            self.tokenizer.decode(tokens, skip_special_tokens=True),
            [logits[0].log_softmax(-1)[token].item() for logits, token in steps],
            [scores[0].topk(2) for scores in output.scores],
        )


def assert_same_beams(results, expected):
    """The same outputs, in the same order but for those whose scores nearly tie."""
    for result, (_, score) in zip(results, expected, strict=True):
        tied = [tokens for tokens, other in expected if abs(other - score) <= NEAR_TIE]
        assert result.token_ids in tied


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
