"""The `specdec` command. Torch is imported only once a command needs a model."""
