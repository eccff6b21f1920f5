"""`specdec train`: from source text to a finished drafter folder, in a given time."""
