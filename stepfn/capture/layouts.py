"""Memory layouts inside the graph, such as channels-last convolutions. The user's tensors keep theirs."""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch import Tensor, fx
from torch._inductor.inductor_prims import force_stride_order
from torch._prims_common import suggest_memory_format
from torch.fx.experimental.symbolic_shapes import statically_known_true

from .tracing import Rewrite

aten = torch.ops.aten

# How many leading arguments are images or kernels.
CONVOLUTIONS = {aten.convolution.default: 2, aten.convolution_backward.default: 3}
READ_STRIDES = (aten.as_strided.default, aten.as_strided_scatter.default, aten.view_as_complex.default)


class DenseJoins(Rewrite):
    """Inductor turns a `cat` with one non-empty tensor, as into an empty cache, into a copy that keeps its strides."""

    def __call__(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if op is not aten.cat.default or sum(statically_known_true(part.numel() > 0) for part in args[0]) > 1:
            return NotImplemented
        joined = op(*args, **kwargs)
        return joined.clone(memory_format=suggest_memory_format(joined))


def channels_last(images: Tensor) -> Tensor:
    return images.contiguous(memory_format=torch.channels_last)


def is_channels_first(tensor: Tensor) -> bool:
    """With a size of 1 a tensor has both layouts. The one that torch sees decides the result's, and so dropout's."""
    return tensor.is_contiguous() and suggest_memory_format(tensor) == torch.contiguous_format


def use_channels_last(graph: fx.Graph) -> None:
    """Convert what goes into each convolution of a functional graph.

    Inductor then carries the layout forward, and drops every conversion that has become needless.
    """
    if any(node.target in READ_STRIDES for node in graph.nodes):
        return
    restored = [node for node in graph.find_nodes(op="call_function", target=aten.clone.default) if _restores(node)]
    for node in restored:
        node.replace_all_uses_with(node.args[0])
        graph.erase_node(node)
    converted: dict[fx.Node, fx.Node] = {}
    for node in list(graph.nodes):
        for index, source in enumerate(node.args[: CONVOLUTIONS.get(node.target, 0)]):
            value = source.meta["val"]
            if value.ndim != 4 or value.dtype == torch.float64:
                break
            if source not in converted:
                with graph.inserting_before(node), value.fake_mode:
                    layout: dict[str, Any] = {"memory_format": torch.channels_last}
                    converted[source] = graph.call_function(aten.clone.default, (source,), layout)
                    converted[source].meta["val"] = aten.clone.default(value, **layout)
            node.update_arg(index, converted[source])
    if converted or restored:
        _keep_output_strides(graph)


def _restores(clone: Any) -> bool:
    """Whether it only gives a channels-last result of stepfn's own operations the layout that torch's would have."""
    source = clone.args[0]
    maker = source.args[0] if source.target is operator.getitem else source
    return (
        getattr(maker.target, "namespace", None) == "stepfn"
        and source.meta["val"].ndim == 4
        and not is_channels_first(source.meta["val"])
    )


def _keep_output_strides(graph: fx.Graph) -> None:
    """A fused optimizer takes a gradient to be laid out as its parameter is."""
    (output,) = graph.find_nodes(op="output")
    for node in output.all_input_nodes:
        value = node.meta.get("val")
        if node.op != "placeholder" and isinstance(value, Tensor) and value.ndim > 1:
            strides = [stride if isinstance(stride, int) else stride.node.hint for stride in value.stride()]
            with graph.inserting_before(output):
                pinned = graph.call_function(force_stride_order, (node, strides))
            pinned.meta["val"] = value
            output.replace_input_with(node, pinned)
