"""Compiling the real `step` of any optimizer whose update is tensor arithmetic.

`contents` finds all that the optimizer holds, and `tracing` runs its `step` on a twin with fake tensors. Counters and
rates are followed by `numbers`, so that their arithmetic stays on the host. `pieces` cuts the graph by parameter,
and `runner` runs those. `branches` follows Python's branches on the values of tensors. A trace is saved under the
optimizers' `fingerprints`.
"""
