"""transformers' `generate` as a system of the harness, alone or with an assistant model."""

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForSeq2SeqLM, GenerationConfig, PreTrainedModel
from transformers.utils.logging import disable_progress_bar

from specdec.errors import SpecDecError
from specdec.evaluation.harness import Measurement, Setup


class Runner:
    def __init__(self, setup: Setup, assistant: str | None = None) -> None:
        if setup.dtype == "int8":
            raise SpecDecError("it has no int8 of its own")
        torch.set_num_threads(setup.threads)
        disable_progress_bar()
        rules, options = setup.rules, setup.options
        self.model = _load(setup.model, setup, setup.commit)
        self.assistant = _load_assistant(assistant, setup) if assistant else None
        search: dict[str, object] = {}
        if beams := setup.beams:
            search = {
                "num_beams": beams.size,
                "length_penalty": beams.length_penalty,
                "early_stopping": beams.early_stopping,
            }
        if options.is_random:
            torch.manual_seed(options.seed)
            search = {
                "do_sample": True,
                "temperature": options.temperature or 1.0,
                "top_k": options.top_k or 0,
                "top_p": options.top_p or 1.0,
            }
        self.eos_tokens = rules.eos_tokens
        self.pad_token = self.model.config.pad_token_id or 0
        # Replace the whole config, so that transformers applies no setting that we ignore.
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
            **search,
        )

    @torch.inference_mode()
    def __call__(self, sources: list[list[int]]) -> Measurement:
        rows = [torch.tensor(source, device=self.model.device) for source in sources]
        tokens = pad_sequence(rows, batch_first=True, padding_value=self.pad_token)
        mask = pad_sequence([torch.ones_like(row) for row in rows], batch_first=True)
        assisted = {}
        if self.assistant:
            # Without this mask, the assistant is fed its whole prefix again on top of its cache,
            # which is slow and spoils its drafts.
            assisted = {"assistant_model": self.assistant, "decoder_attention_mask": mask[:, :1]}
        padded = self.model.generate(tokens, attention_mask=mask, **assisted)
        return Measurement.of([self._unpadded(output) for output in padded[:, 1:].tolist()])

    def _unpadded(self, output: list[int]) -> list[int]:
        ends = (index + 1 for index, token in enumerate(output) if token in self.eos_tokens)
        return output[: next(ends, None)]


def _load(name: str, setup: Setup, commit: str | None = None) -> PreTrainedModel:
    dtype = getattr(torch, setup.dtype)
    model = AutoModelForSeq2SeqLM.from_pretrained(name, dtype=dtype, revision=commit or "main")
    return model.to(setup.device)


def _load_assistant(name: str, setup: Setup) -> PreTrainedModel:
    """The assistant uses transformers' own draft schedule, unless a block size is given."""
    assistant = _load(name, setup)
    if setup.options.block_size:
        assistant.generation_config.update(
            num_assistant_tokens=setup.options.block_size,
            num_assistant_tokens_schedule="constant",
            assistant_confidence_threshold=0,
        )
    return assistant
