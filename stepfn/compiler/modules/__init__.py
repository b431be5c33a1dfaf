"""Compiling the modules of a loss that cannot be captured whole."""
