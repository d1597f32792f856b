"""Drives the real scheduler on a clock of its own, for machines that are not at hand."""
