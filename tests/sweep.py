"""stepfn's CPU rewrites against eager, with no check as a net, on torch's own samples in odd layouts and dtypes.

It is a program of its own, since importing the samples changes settings of the whole process.
"""

import argparse
import collections
import itertools
import operator
import random
import re
import sys
import warnings
from functools import partial

import torch
import torch.nn.functional as F
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.common_modules import module_db
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from stepfn.compiler.cpu import TunedInductor
from stepfn.compiler.trace.tracing import Call, trace
from stepfn.parts.report import Report

# What reaches an operation that stepfn rewrites, or has a layout that it changes.
OPERATIONS = re.compile(
    r"(nn\.functional\.)?(.*conv.*|.*pool.*|.*_norm|pad|interpolate|.*shuffle|linear|embedding|scaled_dot.*|silu|ge?lu"
    r"|.*cross_entropy|nll_loss|dropout.*|unfold|grid_sample|mm|addmm|matmul|tanh|where|softmax|cat|remainder|div"
    r"|floor_divide|gather|take|index_(select|put|add|copy|fill)|scatter(_add)?|__getitem__|normal|bernoulli|mul|lerp)"
)
MODULES = re.compile(r"nn\.(Conv.*|.*Pool2d|.*Norm.*|Linear|.*Pad2d|Embedding|Multihead.*|TransformerEncoderLayer)")
TOLERANCES = {torch.float32: 1e-3, torch.bfloat16: 6e-2, torch.float16: 1e-2, torch.float64: 1e-7, torch.int64: 1e-6}
NARROW = (torch.bfloat16, torch.float16)
SAMPLES_IN_A_GRAPH = 5


def in_an_odd_layout(tensor, chance):
    if tensor.ndim == 0 or tensor.layout != torch.strided:
        return tensor
    order = chance.sample(range(tensor.ndim), tensor.ndim)
    layouts = [
        lambda: tensor,
        lambda: tensor.permute(order).contiguous().permute([order.index(dim) for dim in range(tensor.ndim)]),
        lambda: torch.stack([tensor, tensor], -1)[..., 1],
        lambda: tensor.movedim(min(1, tensor.ndim - 1), -1).contiguous().movedim(-1, min(1, tensor.ndim - 1)),
    ]
    return chance.choice(layouts)()


def as_a_case(function, arguments, chance):
    """A function of tensors that gives the results and their gradients, and those tensors."""
    leaves, structure = tree_flatten(arguments)
    places = [index for index, leaf in enumerate(leaves) if torch.is_tensor(leaf)]
    tensors = [in_an_odd_layout(leaves[place].detach(), chance) for place in places]
    tensors = [tensor.requires_grad_(leaves[place].requires_grad) for place, tensor in zip(places, tensors)]
    first = tensors[0] if tensors else torch.zeros(())
    convolved = first.ndim == 4 and first.is_floating_point() and first.numel() and chance.random() < 0.5

    def case(*tensors):
        given = list(leaves)
        for place, tensor in zip(places, tensors):
            given[place] = tensor if tensor.requires_grad else tensor.clone()
        if convolved:  # inside the graph its result is channels-last
            same = torch.eye(first.size(1), dtype=tensors[0].dtype)[..., None, None]
            given[places[0]] = F.conv2d(given[places[0]], same)
        results = [leaf for leaf in tree_leaves(function(*tree_unflatten(given, structure))) if torch.is_tensor(leaf)]
        sums = [(result * pattern(result)).sum() for result in results if result.requires_grad]
        trained = [tensor for tensor in tensors if tensor.requires_grad]
        grads = torch.autograd.grad(sums, trained, allow_unused=True) if sums else ()
        return [tensor.detach().clone() for tensor in (*results, *grads) if tensor is not None]

    return case, tensors


def pattern(like):
    return (torch.arange(like.numel()) % 7 - 2).view(like.shape).to(like.dtype)


def cases_of_an_operation(info, dtype):
    # torch's own entry for a random operation seeds the stream and puts it back.
    is_wrapped = "wrapper_set_seed" in getattr(getattr(info.op, "__code__", None), "co_names", ())
    function = operator.attrgetter(info.name)(torch) if is_wrapped else info.op
    for sample in info.sample_inputs("cpu", dtype, requires_grad=info.supports_autograd and dtype.is_floating_point):
        yield (lambda args, kwargs: function(*args, **kwargs)), ((sample.input, *sample.args), sample.kwargs)


def cases_of_a_module(info, dtype):
    for sample in info.module_inputs_func(info, device="cpu", dtype=dtype, requires_grad=True, training=True):
        module = info.module_cls(*sample.constructor_input.args, **sample.constructor_input.kwargs).to(dtype)
        state = {**dict(module.named_parameters()), **dict(module.named_buffers())}
        yield partial(call_module, module), (sample.forward_input.args, sample.forward_input.kwargs, state)


def call_module(module, args, kwargs, state):
    return torch.func.functional_call(module, state, args, kwargs)


def works_eagerly(case, tensors):
    try:
        return bool(case(*tensors))
    except Exception:  # torch refuses that layout or dtype
        return False


def outcomes(cases, tolerance):
    """For each case `None`, or what went wrong. `declined` is no fault: a step would then not use the rewrites."""

    def body(inputs):
        remaining = iter(inputs)
        return [case(*itertools.islice(remaining, len(tensors))) for case, tensors in cases]

    inputs, compiler = [tensor for _, tensors in cases for tensor in tensors], TunedInductor(CPU, Report(quiet=True))
    try:
        traced = trace(Call(body, ()), inputs, inputs, [], compiler.rewrites())
        run = compiler.compile(traced.module, traced.arguments, inputs)()
    except Exception as error:
        return apart(cases, tolerance) or [f"declined: {error}"]
    torch.manual_seed(0)
    expected = body(inputs)
    torch.manual_seed(0)
    try:
        actual = traced.assemble(list(run([inputs[index] for index in traced.used])), inputs)
    except Exception as error:
        return apart(cases, tolerance) or [f"raised: {error}"]
    found = [difference(*pair, tolerance) for pair in zip(actual, expected)]
    return [fault and (excuse(case, ours, tolerance) or fault) for fault, case, ours in zip(found, cases, actual)]


def excuse(case, actual, tolerance):
    """In 16 bits some of torch's kernels round far more often than generated code does."""
    function, tensors = case
    if any(tensor.dtype in NARROW for tensor in tensors):
        wide = [t.detach().float().requires_grad_(t.requires_grad) if t.dtype in NARROW else t for t in tensors]
        expected = [item.to(ours.dtype) for item, ours in zip(function(*wide), actual)]
        return None if difference(actual, expected, tolerance) else "equal in float32: eager is further off"


def apart(cases, tolerance):
    return len(cases) > 1 and [outcome for case in cases for outcome in outcomes([case], tolerance)]


def difference(actual, expected, tolerance):
    largest = max(float(item.double().nan_to_num(0, 0, 0).abs().max()) if item.numel() else 0 for item in expected)
    try:
        torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance * largest / 4, equal_nan=True)
    except AssertionError as error:
        return f"wrong: {error}"


def graphs():
    for dtype in TOLERANCES:
        for info in op_db:
            if OPERATIONS.fullmatch(info.name) and dtype in info.supported_dtypes("cpu"):
                yield f"{info.name} {info.variant_test_name} {dtype}", partial(cases_of_an_operation, info), dtype
        for info in module_db if dtype.is_floating_point else ():
            if MODULES.fullmatch(info.name):
                yield f"{info.name} {dtype}", partial(cases_of_a_module, info), dtype


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.sweep", description=__doc__)
    parser.add_argument("--graphs", type=int, help="how many to choose; by default all")
    parser.add_argument("--matching", default="", help="a pattern for their names")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    chosen, totals = [graph for graph in graphs() if re.search(arguments.matching, graph[0])], collections.Counter()
    for name, samples, dtype in random.Random(arguments.seed).sample(chosen, arguments.graphs or len(chosen)):
        chance = random.Random(f"{name} {arguments.seed}")
        torch.manual_seed(arguments.seed)
        cases = [as_a_case(*sample, chance) for sample in samples(dtype)]
        usable = (case for case in chance.sample(cases, len(cases)) if works_eagerly(*case))
        cases = list(itertools.islice(usable, SAMPLES_IN_A_GRAPH))
        for outcome in outcomes(cases, TOLERANCES[dtype]) if cases else ():
            totals[(outcome or "equal").partition(":")[0]] += 1
            if outcome:
                print(name, " ".join(outcome.split())[:300], flush=True)
    print(dict(totals))
    sys.exit(bool(totals["wrong"] or totals["raised"] or not totals["equal"]))


CPU = torch.device("cpu")

if __name__ == "__main__":
    main()
