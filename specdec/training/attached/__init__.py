"""Train an attached drafter in plain PyTorch. The fairseq plugin reuses the network's half."""
