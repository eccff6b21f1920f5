"""Distillation, block masking and losses, in plain PyTorch."""
