"""Steps that run through PopTorch, whose device program owns backward, zeroing and the update.

`train` and `evaluate` are the steps. They cut calls into shards (`inputs`) and hand them to a `program`, which
compiles the `graph`, keeps it in line with the model's `weights` and the optimizer's `mirror`, and shares the device.

The device repeats the loss's first run in Python. `tracer` follows its tensors and `reads` its code, `reruns` sees
whether a second run would agree, and `guards` notices when something that it read has changed.
"""
