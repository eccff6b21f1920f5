"""The exact probability of each whole output, by transformers, and a test of samples against it."""

from collections import Counter

import torch
import transformers as hf

# Samples that are this unlikely under the exact distribution do not come from it.
SIGNIFICANCE = 1e-3


def processors(eos, rules, temperature=1.0, top_k=None, top_p=None):
    return hf.LogitsProcessorList(
        [
            hf.RepetitionPenaltyLogitsProcessor(rules["repetition_penalty"]),
            hf.NoRepeatNGramLogitsProcessor(rules["no_repeat_ngram_size"]),
            hf.MinNewTokensLengthLogitsProcessor(1, rules["min_new_tokens"], eos),
            hf.SuppressTokensLogitsProcessor(rules["suppress_tokens"]),
            hf.TemperatureLogitsWarper(temperature),
            *([hf.TopKLogitsWarper(top_k)] if top_k else []),
            *([hf.TopPLogitsWarper(top_p)] if top_p else []),
        ]
    )


@torch.inference_mode()
def enumerate_outputs(reference, text, rules, **shaping):
    """Every output that can be drawn, as a tuple of tokens, and its probability."""
    config, source = reference.model.config, reference.tokenizer(text, return_tensors="pt")
    process = processors(config.eos_token_id, rules, **shaping)
    growing, finished = {(): 1.0}, {}
    for _ in range(rules["max_new_tokens"]):
        histories = torch.tensor([[config.decoder_start_token_id, *each] for each in growing])
        sources = source["input_ids"].expand(len(histories), -1)
        logits = reference.model(input_ids=sources, decoder_input_ids=histories).logits[:, -1]
        following = process(histories, logits).softmax(-1)
        longer = {
            (*output, token): chance * row[token].item()
            for (output, chance), row in zip(growing.items(), following, strict=True)
            for token in row.nonzero().flatten().tolist()
        }
        finished |= {o: chance for o, chance in longer.items() if o[-1] == config.eos_token_id}
        growing = {output: chance for output, chance in longer.items() if output not in finished}
    return finished | growing


def p_value(samples, exact):
    """Of Pearson's chi-squared test. Outcomes expected under five times are counted as one."""
    seen, total = Counter(samples), len(samples)
    if seen.keys() - exact.keys():
        return 0.0
    rare = [outcome for outcome, chance in exact.items() if chance * total < 5]
    groups = [[outcome] for outcome in exact.keys() - rare] + ([rare] if rare else [])
    assert len(groups) > 3, "too few outcomes for a test"
    statistic = 0.0
    for group in groups:
        expected = total * sum(exact[outcome] for outcome in group)
        statistic += (sum(seen[outcome] for outcome in group) - expected) ** 2 / expected
    halves = torch.tensor([len(groups) - 1, statistic], dtype=torch.float64) / 2
    return torch.special.gammaincc(*halves).item()
