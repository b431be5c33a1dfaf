"""Comparing a program with the user's own Python on a real call, before its result is used."""

FIRST_RECHECK = 64
GROWTH = 8


def next_check(calls: int) -> int:
    """The call at which a program that has just passed is due again."""
    due = FIRST_RECHECK
    while due <= calls:
        due *= GROWTH
    return due
