"""Drafters for a GPU: each drafts in one graph, and never waits for the device."""
