"""Runs a `Plan`. It needs torch 2.9, and is imported only when a step compiles.

There are two levels, each with its own guards. `dynamo` captures the loss, guards the Python state that it reads and
replays what it writes. `programs` has `trace` join that graph to backward and the update, and the backend compile it.
"""
