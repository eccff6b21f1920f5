"""One round of draft, verify, accept and commit, and the rules that it applies to token ids."""
