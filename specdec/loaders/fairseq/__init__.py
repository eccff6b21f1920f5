"""fairseq checkpoints, dictionaries and subword models, read without fairseq."""
