"""The independent drafter: the non-autoregressive Spec-Drafter of Xia et al. 2023."""
