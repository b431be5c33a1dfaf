"""For what is done on every update, with its loops left to C."""

import itertools
import operator
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any


class Key(tuple[Hashable, ...]):
    """A plain tuple would be hashed anew each time."""

    def __hash__(self) -> int:
        if not vars(self):
            self._hash = super().__hash__()
        return self._hash


def picker(places: Sequence[int]) -> Callable[[Sequence[Any]], Sequence[Any]]:
    if len(places) > 1:
        return operator.itemgetter(*places)
    return operator.itemgetter(slice(places[0], places[0] + 1) if places else slice(0))


def joined(parts: Iterable[Iterable[Any]]) -> list[Any]:
    return list(itertools.chain.from_iterable(parts))


def are_the_same(these: Sequence[Any], those: Sequence[Any]) -> bool:
    return len(these) == len(those) and all(map(operator.is_, these, those))
