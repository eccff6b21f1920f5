"""Training the attached Spec-Drafter, in plain PyTorch."""
