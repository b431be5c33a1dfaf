"""Python numbers that change between updates, such as a step counter, and a tape of the arithmetic on them.

Each has its value in the update being traced, so Python branches as it really would. The tape computes the same from
a later update's numbers, and notices if a branch would go the other way.
"""

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow")
COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
UNARY: dict[str, Any] = {
    "neg": operator.neg,
    "pos": operator.pos,
    "abs": abs,
    "ceil": math.ceil,
    "floor": math.floor,
    "round": round,
}


class Formulas(NamedTuple):
    """Its registers are the inputs, and then the result of each line."""

    lines: list[tuple[Callable[..., Any], tuple[int, ...]]]
    assumed: dict[int, Any]

    def run(self, inputs: Sequence[Any]) -> list[Any] | None:
        """The registers, or `None` if the trace does not hold for these inputs."""
        registers = list(inputs)
        try:
            for function, places in self.lines:
                registers.append(function(*[registers[place] for place in places]))
        except (ArithmeticError, ValueError):
            return None
        return registers if all(registers[place] == value for place, value in self.assumed.items()) else None


class Tape:
    def __init__(self, inputs: Sequence[Any]) -> None:
        self.inputs = [Number(self, place, value) for place, value in enumerate(inputs)]
        self.read: Callable[[Number], Any] = float  # what stands for a number beside a traced one
        self.formulas = Formulas([], {})
        self._known: dict[Any, Number] = {}

    def apply(self, function: Callable[..., Any], *operands: Any) -> "Number":
        numbers = [item if isinstance(item, Number) else self._constant(item) for item in operands]
        try:
            return self._line(function, numbers)
        except (ArithmeticError, ValueError):  # the optimizer may catch it, which is a branch too
            for number in numbers:
                self.assume(number)
            raise

    def assume(self, number: "Number") -> Any:
        self.formulas.assumed[number.place] = number.value
        return number.value

    def _constant(self, value: Any) -> "Number":
        key = type(value), repr(value)
        if key not in self._known:
            self._known[key] = self._line(partial(_itself, value), [])
        return self._known[key]

    def _line(self, function: Callable[..., Any], operands: Sequence["Number"]) -> "Number":
        line = function, tuple(operand.place for operand in operands)
        if line not in self._known:
            value = function(*(operand.value for operand in operands))
            self._known[line] = Number(self, len(self.inputs) + len(self.formulas.lines), value)
            self.formulas.lines.append(line)
        return self._known[line]


class Number:
    """It is no subclass of `float`, whose value C code would read unseen."""

    def __init__(self, tape: Tape, place: int, value: Any) -> None:
        self.tape, self.place, self.value = tape, place, value

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        """For the optimizer's `isinstance`."""
        return type(self.value)

    @classmethod
    def __torch_function__(cls, *_: Any, **__: Any) -> Any:
        """With this, torch takes it in any place and leaves it to the trace's mode."""
        return NotImplemented

    def __bool__(self) -> bool:
        return bool(self.tape.assume(self.tape.apply(bool, self)))

    def __float__(self) -> float:
        return float(self.tape.assume(self))

    def __int__(self) -> int:
        return int(self.tape.assume(self.tape.apply(int, self)))

    def __index__(self) -> int:
        return operator.index(self.tape.assume(self))

    def __hash__(self) -> int:
        return hash(self.tape.assume(self))

    def __format__(self, form: str) -> str:
        return format(self.tape.assume(self), form)

    def __repr__(self) -> str:
        return repr(self.tape.assume(self))


def _itself(value: Any) -> Any:
    return value


def is_number(value: Any) -> bool:
    return type(value) is Number


def _method(function: Callable[..., Any], reflected: bool = False, decides: bool = False) -> Callable[..., Any]:
    def method(number: Number, *others: Any) -> Any:
        is_traced = any(isinstance(other, torch.SymFloat | torch.Tensor) for other in others)
        if not is_traced and not all(isinstance(other, int | float) for other in others):
            return NotImplemented
        operands = (number.tape.read(number) if is_traced else number, *others)[:: -1 if reflected else 1]
        if is_traced:
            return function(*operands)
        result = number.tape.apply(function, *operands)
        return number.tape.assume(result) if decides else result

    return method


for _name in ARITHMETIC:
    setattr(Number, f"__{_name}__", _method(getattr(operator, _name)))
    setattr(Number, f"__r{_name}__", _method(getattr(operator, _name), reflected=True))
for _name in COMPARISONS:
    setattr(Number, f"__{_name}__", _method(getattr(operator, _name), decides=True))
for _name, _function in UNARY.items():
    setattr(Number, f"__{_name}__", _method(_function))
