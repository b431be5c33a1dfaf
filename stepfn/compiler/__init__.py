"""Whole-step compilation. All use of torch's private compiler interfaces is here, and is imported only when needed.

Two levels, each with its own guards. `frontend` has Dynamo capture the loss, which guards the Python state that the
loss reads and replays what it writes. `programs` traces that graph together with backward and the update, and has the
backend compile the result. `captured` joins the two.
"""
