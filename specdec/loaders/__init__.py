"""From a checkpoint to a model, a tokenizer and logit rules."""
