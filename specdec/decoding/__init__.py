"""The draft-and-verify loop and the rules it applies, all on token ids."""
