"""From the user's Python to a graph."""
