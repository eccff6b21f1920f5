"""Whole documents: a format finds their text, and this package translates or summarizes it."""
