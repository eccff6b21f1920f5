"""Stated here, and read by the build, so that a tree that is not installed knows it too."""

VERSION = "0.1.0"
