"""The pass for a GPU: all on the device, in fixed shapes, with one read of its result."""
