"""A learning rate that rises, stays, and falls to 0 just as the run ends."""


def rate_share(updates: int, done: float, warmup_updates: int, decay_share: float) -> float:
    """The share of the peak rate for the next update. `done` is the share of the run so far."""
    return max(min((updates + 1) / (warmup_updates + 1), (1 - done) / decay_share, 1.0), 0.0)
