"""COMET, whose pins conflict with ours, so that it runs in an environment of its own."""
