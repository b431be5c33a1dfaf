"""The one exception that stepfn raises, and the argument checks that raise it."""

from __future__ import annotations

import numbers
import reprlib
from typing import Any, Mapping, Sequence


class StepError(Exception):
    """A step was given something it cannot use. The message names the cause and a fix."""


def bad_argument(name: str, value: object, fix: str) -> StepError:
    return StepError(f"{name}={reprlib.repr(value)} is not valid: {fix}.")


def check_choice(name: str, value: object, choices: Sequence[object]) -> None:
    # Types are compared too, since 1 == True.
    if not any(isinstance(value, type(choice)) and value == choice for choice in choices):
        raise bad_argument(name, value, f"use one of {', '.join(map(repr, choices))}")


def check_positive_int(name: str, value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < 1:
        raise bad_argument(name, value, "use a whole number of at least 1")
    return int(value)


def check_number(name: str, value: Any, *, zero_allowed: bool) -> float:
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        number = float(value)
        if number > 0 or (zero_allowed and number == 0):
            return number
    raise bad_argument(name, value, "use a number of at least 0" if zero_allowed else "use a number above 0")


def check_callable(name: str, value: object) -> None:
    if value is not None and not callable(value):
        raise bad_argument(name, value, "pass a function, or None")


def one_or_many(name: str, value: Any, kind: type, fix: str) -> tuple[Any, ...]:
    """`value` as a tuple of `kind`, whether it was one or a sequence of them."""
    items = tuple(value) if isinstance(value, Sequence) and not isinstance(value, str) else (value,)
    for item in items:
        if not isinstance(item, kind):
            raise bad_argument(name, item, fix)
    return items


def cannot_compile(reason: str) -> StepError:
    return StepError(f'compile=True, but the loss cannot be compiled: {reason}\nUse compile="auto" or compile=False.')


def require_keys(state: Any, keys: Sequence[str], what: str) -> None:
    missing = [key for key in keys if not isinstance(state, Mapping) or key not in state]
    if missing:
        raise StepError(f"{what} lacks the keys {missing}. Pass what `step.state_dict()` returned, whole.")


def misfit(reason: str) -> StepError:
    return StepError(f"The state does not fit this step: {reason}. Build the step as it was when it was saved.")


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError) or any(text in str(error) for text in ("out of memory", "allocate memory"))


def first_line(error: BaseException) -> str:
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    return lines[0][:300] if lines else type(error).__name__
