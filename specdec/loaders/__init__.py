"""Turn a checkpoint into a model, a tokenizer and logit rules."""
