"""The least time that a workload could take on this CPU: its arithmetic at the best matmul rate, or its traffic."""

import functools
import math
import timeit

import torch
from torch.utils.flop_counter import FlopCounterMode

from .measure import prepare

aten = torch.ops.aten


def floor_seconds(workload):
    model, batches = prepare(workload, "cpu")
    passes = 2 if workload.sam else 1
    operations = passes * sum(count_operations(model, workload, batch) for batch in batches[:8]) / 8
    trained = 0 if workload.evaluates else sum(param.nbytes for param in model.parameters() if param.requires_grad)
    dense = sum(p.nbytes for item in model.modules() for p in item.parameters(False) if not hasattr(item, "sparse"))
    # Each pass reads the weights, tables aside, and an update reads and writes the trained ones and two moments.
    traffic = dense * (1 if workload.evaluates else 2) * passes + trained * 6 / workload.accumulate
    return max(operations / matmul_rate(workload.precision), traffic / bandwidth(max(dense, 3 * trained)))


def count_operations(model, workload, batch):
    counter = FlopCounterMode(display=False, custom_mapping=UNCOUNTED)
    with counter, torch.set_grad_enabled(not workload.evaluates):
        loss = workload.loss_fn(model, *batch)
        if not workload.evaluates:
            loss.backward()
    return counter.get_total_flops()


def attention(query, key, *_, **__):
    return 4 * math.prod(query) * key[-2]


def recurrence(inputs, input_weights, hidden_weights, *_, **__):
    return 2 * math.prod(inputs[:2]) * (math.prod(input_weights) + math.prod(hidden_weights))


UNCOUNTED = {
    aten._scaled_dot_product_flash_attention_for_cpu: attention,
    aten._scaled_dot_product_flash_attention_for_cpu_backward: lambda _, *shapes, **__: 2 * attention(*shapes),
    aten.mkldnn_rnn_layer: recurrence,
    aten.mkldnn_rnn_layer_backward: lambda *shapes, **__: 2 * recurrence(*shapes),
}


@functools.cache
def matmul_rate(precision, size=1024):
    """Operations per second of the faster of torch's two libraries."""
    matrix = torch.randn(size, size, dtype=torch.bfloat16 if precision == "bf16" else torch.float32)
    products = [lambda: matrix @ matrix]
    if torch.backends.mkldnn.is_available():
        products.append(lambda: torch.ops.mkldnn._linear_pointwise(matrix, matrix, None, "none", [], ""))
    return 2 * size**3 / min(map(best_time, products))


def bandwidth(size):
    """Bytes per second, read and written, over a block of that size, which may fit in a cache."""
    block = torch.ones(max(size, 2**22) // 4)
    return 2 * block.nbytes / best_time(block.neg_)


def best_time(function):
    return min(timeit.repeat(function, number=1, repeat=30))
