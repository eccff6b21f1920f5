"""The drafters, each in one file or folder. `choice.py` turns `--drafter` into one of them."""
