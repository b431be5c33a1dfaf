"""Asking little of a GPU: the update in a few launches, and whole calls as CUDA graphs."""
