"""Steps that run through PopTorch, whose device program owns backward, zeroing and the update.

`train` and `evaluate` are the steps. They cut calls into shards (`inputs`) and hand them to a `program`, which
compiles the `graph`, keeps it in line with the `host`'s model and the optimizer's `mirror`, and shares the device.
"""
