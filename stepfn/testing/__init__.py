"""Checks for unit-testing your own steps. They raise `AssertionError`, and need no test framework.

A batch is one call's arguments: a tuple or list is passed by position, a mapping by keyword, and anything else as the
only argument. A check that trains puts the model, the optimizer, the scheduler and the random streams back afterwards.
"""

from .checks import assert_accumulates, assert_agree, assert_no_recompile, assert_overfits, assert_updates
from .events import RecordedEvent, record_events

__all__ = [
    "RecordedEvent",
    "assert_accumulates",
    "assert_agree",
    "assert_no_recompile",
    "assert_overfits",
    "assert_updates",
    "record_events",
]
