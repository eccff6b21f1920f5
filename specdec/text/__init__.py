"""Text in and out, as people really save it."""
