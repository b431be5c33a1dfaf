"""A function of lazy tensors as one XLA program, which runs again with no tracing and updates its weights in place."""

import collections
import contextlib
import itertools
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.debug.metrics as metrics
from torch import Tensor
from torch_xla._dynamo.dynamo_bridge import GraphInputMatcher
from torch_xla.utils.buffer_donor_context import alias_with_buffer_donor_config

from . import ownership

native = torch_xla._XLAC


class Replay:
    def __init__(self, function: Callable[..., Sequence[Any]], arguments: list[Tensor]) -> None:
        """Run `function` once without executing it, and compile what it asked for. No argument changes."""
        _compute_all(arguments)
        with torch.inference_mode(False), torch.no_grad(), _keeping_the_seed():
            arguments = _told_apart(arguments)
            copies = [tensor.clone() for tensor in arguments]
            with _refusing_fallbacks():
                results = list(function(*copies))
            written = [index for index, copy in enumerate(copies) if copy._version]
            # Only a clone is sure to be an output of its own, even if it equals an argument or another result.
            outputs = {index: copies[index].clone() for index in written}
            outputs |= {~index: value.clone() for index, value in enumerate(results) if isinstance(value, Tensor)}
            self._places = _in_donors_order(outputs, arguments)
            self._constants = [None if isinstance(value, Tensor) else value for value in results]
            self._donated = _donated(written, arguments)
            roots = [outputs[place] for place in self._places]
            self._parameters = _parameters_of(roots, arguments)
            self._hash = _compile(roots, [arguments[index] for index in self._donated])

    def __call__(self, arguments: list[Tensor]) -> list[Any]:
        # Left to itself, torch_xla would compute just the lazy ones, and later do again what they share with others.
        if any(ownership.are_lazy(arguments)):
            _compute_all(arguments)
        ownership.claim_for_a_program([arguments[index] for index in self._donated])
        results = list(self._constants)
        for place, output in zip(self._places, native._run_cached_graph(self._hash, self._parameters(arguments))):
            if place < 0:
                results[~place] = output
            else:
                ownership.take_over(arguments[place], output)
        return results


def _compute_all(tensors: list[Tensor]) -> None:
    """Run all that is pending, without moving the random stream on as a barrier does."""
    ownership.are_lazy(tensors)  # a view catches up with its base only when it is looked at
    with _keeping_the_seed():
        torch_xla.sync()


@contextlib.contextmanager
def _keeping_the_seed() -> Iterator[None]:
    seed = xm.get_rng_state()
    try:
        yield
    finally:
        xm.set_rng_state(seed)


@contextlib.contextmanager
def _refusing_fallbacks() -> Iterator[None]:
    def counts() -> dict[str, int]:
        return {name: metrics.counter_value(name) for name in metrics.counter_names() if name.startswith("aten::")}

    before = counts()
    yield
    if fallen_back := [name for name, count in counts().items() if count != before.get(name)]:
        # Their results would be frozen into the program.
        raise NotImplementedError(f"XLA runs {', '.join(fallen_back)} on the CPU")


def _buffers(tensors: Sequence[Tensor]) -> list[int]:
    xm.wait_device_ops()  # a result has another handle until it has arrived
    handles: list[int] = native._get_tensors_handle(tensors)
    return handles


def _told_apart(arguments: list[Tensor]) -> list[Tensor]:
    """A buffer is one parameter, however many arguments have it today. Equal scalars have one, with constants too."""
    buffers = _buffers(arguments)
    users = collections.Counter(buffers)
    shared = [index for index, buffer in enumerate(buffers) if users[buffer] > 1 or arguments[index].ndim == 0]
    copies = dict(zip(shared, ownership.fresh_copies([arguments[index] for index in shared])))
    return [copies.get(index, tensor) for index, tensor in enumerate(arguments)]


def _sources(roots: list[Tensor], arguments: list[Tensor]) -> tuple[list[int | None], list[int], list[Tensor]]:
    """For each parameter of the program: the argument that it is, torch_xla's name for it, and its present value."""
    places = {buffer: index for index, buffer in enumerate(_buffers(arguments))}
    names, values = native._get_tensors_xla_device_data_node(roots)
    return list(map(places.get, _buffers(values))), names, values


def _parameters_of(roots: list[Tensor], arguments: list[Tensor]) -> Callable[[list[Tensor]], list[Tensor]]:
    """What gives the program's parameters, from a call's arguments, its own constants and the next random seed."""
    places, names, values = _sources(roots, arguments)
    keys = [name if place is None else ("argument", place) for place, name in zip(places, names)]
    given = {key: place for key, place in zip(keys, places) if place is not None}
    return GraphInputMatcher(given, keys, values, set(given))  # type: ignore[no-any-return]


def _donated(written: list[int], arguments: list[Tensor]) -> list[int]:
    """The weights, and the optimizer's state, which comes after them.

    What comes before is the loss's own, such as BatchNorm's statistics. The step keeps their old values for a skip.
    """
    # Told to donate nothing, torch_xla would still look for the program under the name of one that does.
    if os.environ.get("XLA_ENABLE_PARAM_ALIASING") in ("0", "false") or native._xla_get_auto_sharding():
        return []
    return list(itertools.dropwhile(lambda index: not arguments[index].requires_grad, written))


def _in_donors_order(outputs: dict[int, Tensor], arguments: list[Tensor]) -> list[int]:
    """The places of the outputs: that of an argument, or the complement of that of a result.

    XLA pairs donors with outputs of their size, each in order, and a weight that lands in another's buffer costs a
    copy. Parameters are numbered as the outputs reach them, so that order has to settle.
    """
    written, results = [place for place in outputs if place >= 0], [place for place in outputs if place < 0]
    scalars = [place for place in results if outputs[place].ndim == 0]
    for _ in range(2):
        reached = _sources([outputs[place] for place in scalars + written], arguments)[0]
        rank = {place: index for index, place in enumerate(reached)}
        written.sort(key=lambda place: rank.get(place, len(rank)))
    return scalars + written + [place for place in results if outputs[place].ndim]


def _compile(roots: list[Tensor], donors: list[Tensor]) -> bytes:
    try:
        for tensor in donors:
            native._set_buffer_donation(tensor, True)
        with alias_with_buffer_donor_config():
            name: bytes = native._get_graph_hash(roots)
            native._xla_warm_up_cache(roots, [])
    finally:
        for tensor in donors:  # or the next barrier would donate them, whoever shares them
            native._set_buffer_donation(tensor, False)
    return name
