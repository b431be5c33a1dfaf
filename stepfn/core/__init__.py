"""Tensors and trees."""
