"""The order of things in a call."""
