"""The GPU's route on the CPU, where it has values: bulk operations, fused kernels, and a tape for a CUDA graph."""

import types

import optree
import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from .harness import interpret


def tensors_in(tree):
    return [leaf for leaf in optree.tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def aliases(tree):
    return optree.tree_map(lambda leaf: leaf.detach() if isinstance(leaf, torch.Tensor) else leaf, tree)


class Tape(TorchDispatchMode):
    """Like a CUDA graph, it fixes addresses and numbers, cannot read, and has no effect until it is replayed."""

    def __init__(self):
        super().__init__()
        self.operations, self.before = [], {}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op is torch.ops.aten._local_scalar_dense.default:
            raise RuntimeError("operation not permitted when stream is capturing")
        kwargs = kwargs or {}
        for storage in (tensor.untyped_storage() for tensor in tensors_in((args, kwargs))):
            self.before.setdefault(storage.data_ptr(), (storage, storage.clone()))
        given, result = aliases((args, kwargs)), op(*args, **kwargs)
        for storage in (tensor.untyped_storage() for tensor in tensors_in(result)):
            self.before.setdefault(storage.data_ptr(), (storage, storage.clone().fill_(255)))
        if not op.is_view and torch.Tag.inplace_view not in op.tags:
            self.operations.append((op, *given, aliases(tensors_in(result))))
        return result

    def undo(self):
        for storage, values in self.before.values():
            storage.copy_(values)
        self.before.clear()

    def replay(self):
        for op, args, kwargs, places in self.operations:
            for place, result in zip(places, tensors_in(op(*args, **kwargs))):
                if place.data_ptr() != result.data_ptr():
                    place.copy_(result)


class Capturer:
    def __init__(self, device):
        pass

    def stream(self):
        return 0

    def capture(self, function, sibling):
        tape = Tape()
        try:
            with torch.random.fork_rng(devices=[]), tape:
                return tape, function()
        finally:
            tape.undo()


def rewinding(replay_fault):
    """The host's random stream stands for the device's."""
    host = types.SimpleNamespace(random_state=torch.get_rng_state, set_random_state=torch.set_rng_state)
    return lambda *args: replay_fault(*args[:-1], host)


def install(monkeypatch):
    from stepfn.compiler.check.replays import replay_fault
    from stepfn.compiler.programs import Programs
    from stepfn.compiler.trace.exact_ops import DenseJoins, PlainViews
    from stepfn.compiler.trace.rectified import RectifiedPooling

    monkeypatch.setattr(Programs, "built", _disable_current_modes()(Programs.built))  # guards would notice the tape
    monkeypatch.setattr("stepfn.compiler.cuda.recordings.replay_fault", rewinding(replay_fault))
    monkeypatch.setattr("stepfn.core.bulk.DEVICE", "cpu")
    monkeypatch.setattr("stepfn.core.internals.is_free_to_read", lambda tensor: False)
    monkeypatch.setattr("stepfn.compiler.cuda.driver.Capturer", Capturer)
    monkeypatch.setattr("stepfn.compiler.inductor.Inductor.compile", interpret)
    monkeypatch.setattr(
        "stepfn.compiler.inductor.Inductor.rewrites", lambda _: (DenseJoins(), PlainViews(), RectifiedPooling())
    )
