"""Dropout's masks: the very ones that `bernoulli_` would draw, several times as fast.

torch runs its Mersenne Twister a word at a time. A word depends only on those 227, 623 and 624 places back, so
a vector loop that reads and writes the same memory can make sixteen at once.
"""

from __future__ import annotations

import functools
import math
import threading
from typing import Any, Callable

import torch
from torch import Tensor
from torch._dynamo.convert_frame import compile_lock
from torch._inductor import config as inductor_config
from torch._inductor.compile_fx import compile_fx_inner
from torch.fx.experimental.proxy_tensor import make_fx

from stepfn.compiler.trace.opaque import define
from stepfn.parts.report import logger

STATE_WORDS = 624
FAR_WORD = 397
CHUNK_WORDS = 96 * STATE_WORDS  # it stays in a core's cache
KERNEL_WORDS = CHUNK_WORDS + STATE_WORDS
SHORTEST_FAST_MASK = 2**14
SIGN_BIT = -(2**31)
# In a generator's state, seen as 64-bit numbers.
LEFT, NEXT, WORDS = 1, 2, slice(3, 3 + STATE_WORDS)

Kernel = Callable[[list[Tensor]], Any]

# Only torch's own kernel can lock the generator. Once another thread is seen to draw, all masks are left to that.
generator_is_shared = threading.Event()


def _mask(after: Tensor | None, size: int, kept: float) -> Tensor:
    kernel = fast_kernel() if size >= SHORTEST_FAST_MASK and not generator_is_shared.is_set() else None
    if kernel is not None:
        before = torch.get_rng_state()
        mask, state = _draw(kernel, before, size, kept)
        if torch.get_rng_state().equal(before):
            torch.set_rng_state(state)
            return mask
        generator_is_shared.set()
    return _empty(after, size, kept).bernoulli_(kept)


def _empty(after: Tensor | None, size: int, kept: float) -> Tensor:
    return torch.empty(size, dtype=torch.uint8, device="cpu")  # generated code reads bytes five times as fast as bools


draw_mask = define(
    "mask", "(Tensor? after, SymInt size, float kept) -> Tensor", _mask, torch.Tag.nondeterministic_seeded, fake=_empty
)


@functools.cache
def fast_kernel() -> Kernel | None:
    """`None` unless it does just what torch does. Some builds of torch draw with MKL instead."""
    generator, size = torch.Generator(), CHUNK_WORDS + 999
    before = generator.get_state()
    expected = _empty(None, size, 0.7).bernoulli_(0.7, generator=generator), generator.get_state()
    try:
        kernel = _compile()
        same = all(map(torch.equal, _draw(kernel, before, size, 0.7), expected))
    except Exception:  # a step is under way, and cannot step down any more
        logger.debug("Compiling dropout's masks failed", exc_info=True)
        return None
    return kernel if same else None


def _draw(kernel: Kernel, state: Tensor, size: int, kept: float) -> tuple[Tensor, Tensor]:
    """The mask that a generator in `state` would draw, and its state afterwards."""
    state = state.clone().view(torch.int64)
    start = STATE_WORDS + 1 - int(state[LEFT]) % 2**32
    words = _words(KERNEL_WORDS + STATE_WORDS)
    decisions = _words(KERNEL_WORDS + 1)[start % 2 :]  # so that the one at `start` begins a 64-bit number
    high, low = divmod(math.ceil(kept * 2**53), 2**32)
    limits = torch.tensor([high, low + SIGN_BIT], dtype=torch.int32, device="cpu")
    arguments = [words, words[1:], words[FAR_WORD:], limits, words[STATE_WORDS:], decisions]
    # A draw takes two words, so only every other decision is a real one. A narrowing copy picks those out.
    pairs = decisions[start : start + CHUNK_WORDS].view(torch.int64)
    mask, latest = _empty(None, size, kept), state[WORDS]
    for part in mask.split(len(pairs)):
        words[:STATE_WORDS] = latest
        kernel(list(arguments))
        part.copy_(pairs[: len(part)])
        blocks, last = divmod(start + 2 * len(part) - 1, STATE_WORDS)
        latest = words[blocks * STATE_WORDS : (blocks + 1) * STATE_WORDS]
    state[WORDS] = latest.long() % 2**32
    state[LEFT] += start - last - 1  # the upper half is another field
    state[NEXT] = last + 1
    return mask, state.view(torch.uint8)


def _words(count: int) -> Tensor:
    return torch.empty(count, dtype=torch.int32, device="cpu")


def _compile() -> Kernel:
    examples = [_words(size) for size in (KERNEL_WORDS,) * 3 + (2,) + (KERNEL_WORDS,) * 2]
    with compile_lock, inductor_config.patch({"cpp.threads": 1, "size_asserts": False, "alignment_asserts": False}):
        compiled: Any = compile_fx_inner(make_fx(_advance, tracing_mode="fake")(*examples), examples)
    kernel: Kernel = compiled.current_callable
    return kernel


def _advance(first: Tensor, second: Tensor, far: Tensor, limits: Tensor, new: Tensor, decisions: Tensor) -> list[Any]:
    """For each place in the stream: the word 624 on, and whether 53 bits drawn there are below the limit."""
    mixed = (first & SIGN_BIT) | (second & ~SIGN_BIT)
    twisted = far ^ _shifted_right(mixed, 1) ^ (-(mixed & 1) & (0x9908B0DF - 2**32))
    high, low = _tempered(first) & (2**21 - 1), _tempered(second) ^ SIGN_BIT  # so that they compare as unsigned
    below = (high < limits[0]) | ((high == limits[0]) & (low < limits[1]))
    below = torch.ops.prims.convert_element_type(below, torch.int32)
    new.copy_(twisted)
    decisions.copy_(below)
    return []


def _tempered(word: Tensor) -> Tensor:
    word = word ^ _shifted_right(word, 11)
    word = word ^ (word.bitwise_left_shift(7) & (0x9D2C5680 - 2**32))
    word = word ^ (word.bitwise_left_shift(15) & (0xEFC60000 - 2**32))
    return word ^ _shifted_right(word, 18)


def _shifted_right(word: Tensor, bits: int) -> Tensor:
    return word.bitwise_right_shift(bits) & ((1 << 32 - bits) - 1)
