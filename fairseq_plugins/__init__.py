"""The package that fairseq's `--user-dir` names. It registers nothing yet."""
