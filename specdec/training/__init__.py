"""Distillation, the `specdec train` pipeline, the Muon optimizer and checkpoint averaging."""
