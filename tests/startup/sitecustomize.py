"""Every Python process of the tests runs this. conftest.py puts its folder on their path."""

import atexit
import gc

# Importing torch and fairseq makes a million objects that last. Looking for garbage among them,
# then and at exit, would take much of a short process's time.
gc.set_threshold(100_000)
atexit.register(gc.freeze)
