"""transformers' `generate`, greedy."""

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForSeq2SeqLM, GenerationConfig
from transformers.utils.logging import disable_progress_bar

from specdec.evaluation.systems import Outcome, Setup


class Runner:
    def __init__(self, setup: Setup) -> None:
        torch.set_num_threads(setup.threads)
        disable_progress_bar()
        dtype, rules = getattr(torch, setup.dtype), setup.rules
        self.model = AutoModelForSeq2SeqLM.from_pretrained(setup.model, dtype=dtype)
        self.model.to(setup.device)
        self.eos_tokens = rules.eos_tokens
        self.pad_token = self.model.config.pad_token_id or 0
        # Replaced whole, so that no setting which we do not apply gets through.
        self.model.generation_config = GenerationConfig(
            pad_token_id=self.pad_token,
            decoder_start_token_id=rules.start_token,
            eos_token_id=list(rules.eos_tokens),
            max_new_tokens=rules.max_new_tokens,
            min_new_tokens=rules.min_new_tokens or None,
            forced_bos_token_id=rules.forced_first_token,
            forced_eos_token_id=rules.forced_last_token,
            no_repeat_ngram_size=rules.no_repeat_ngram_size,
            repetition_penalty=rules.repetition_penalty,
            bad_words_ids=[list(word) for word in rules.bad_words_ids] or None,
            suppress_tokens=list(rules.suppress_tokens) or None,
            begin_suppress_tokens=list(rules.begin_suppress_tokens) or None,
        )

    @torch.inference_mode()
    def run(self, sources: list[list[int]]) -> Outcome:
        rows = [torch.tensor(source, device=self.model.device) for source in sources]
        tokens = pad_sequence(rows, batch_first=True, padding_value=self.pad_token)
        mask = pad_sequence([torch.ones_like(row) for row in rows], batch_first=True)
        padded = self.model.generate(tokens, attention_mask=mask)[:, 1:].tolist()
        return Outcome([self._unpadded(output) for output in padded])

    def _unpadded(self, output: list[int]) -> list[int]:
        ends = (index + 1 for index, token in enumerate(output) if token in self.eos_tokens)
        return output[: next(ends, None)]
