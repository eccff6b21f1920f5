"""Sequence-level distillation: the verifier's own outputs, as data for fairseq-train."""
