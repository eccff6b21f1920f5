"""COMET scoring. It runs in its own environment, as its dependencies conflict with ours."""
