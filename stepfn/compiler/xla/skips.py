"""Placing the selection that undoes a skipped update where XLA needs no copy for it."""

from torch import fx

from ..foreign.memory import memories, written
from ..trace.optimizers import UNDOES


def undo_early(graph: fx.Graph) -> None:
    """Right after a tensor's last change, so that a weight is made from the very moments that are returned.

    XLA would otherwise work them out a second time, and for that copy the old ones out of their donated memory.
    What then reads an undone moment is undone in its turn.
    """
    latest: dict[int, fx.Node] = {}
    for node in list(graph.nodes):
        if UNDOES in node.meta:
            tensor, selection = node.all_input_nodes
            if [latest.get(memory) for memory in memories(tensor)] == [tensor]:  # or it was changed through a view
                tensor.append(selection)
                selection.append(node)
        latest.update(dict.fromkeys(memories(*written(node)), node))
