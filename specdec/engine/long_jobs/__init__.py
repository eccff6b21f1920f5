"""Work that is saved in parts, so that it can be resumed, and shared among processes."""
