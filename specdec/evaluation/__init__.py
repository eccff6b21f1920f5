"""The benchmark and its reports."""
