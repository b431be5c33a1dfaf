"""The user's objects, and what a step asks of a backend and of its ranks."""
