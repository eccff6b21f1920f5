"""Beam search, with drafts that save passes and change no result."""
