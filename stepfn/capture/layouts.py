"""Channels-last convolutions inside the graph. The user's weights, batches and outputs keep their layout."""

from __future__ import annotations

from typing import Any

import torch
from torch import fx

aten = torch.ops.aten

# How many leading arguments are images or kernels.
CONVOLUTIONS = {aten.convolution.default: 2, aten.convolution_backward.default: 3}
READ_STRIDES = (aten.as_strided.default, aten.as_strided_scatter.default, aten.view_as_complex.default)


def use_channels_last(graph: fx.Graph) -> None:
    """Convert what goes into each convolution of a functional graph.

    Inductor then carries the layout forward, and drops every conversion that has become needless.
    """
    if any(node.target in READ_STRIDES and node.all_input_nodes[0].meta["val"].ndim for node in graph.nodes):
        return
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
