"""A benchmark report as one HTML page."""
