"""Saving and loading a step."""
