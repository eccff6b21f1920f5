"""Distillation, `specdec train`, the user's library of drafters, Muon and checkpoint averaging."""
