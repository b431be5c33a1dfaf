"""A TPU under TorchTPU. torch loads that package by itself, and only its public names are used here.

The paths in comments are files of TorchTPU 0.3 (google-pytorch/torch_tpu), under `torch_tpu/`.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..core.devices import device_module
from ..core.errors import StepError
from ..parts.backend import GraphCompiler
from .accelerator import Accelerator
from .xla_versions import installed_version


class Tpu(Accelerator):
    uploads_floats = True  # work on the host would split the program (_internal/compile/split_compiler.py)

    def __init__(self, device: torch.device) -> None:
        # It counts all the machine's chips, but a process can use one (_internal/device/_device_module.py).
        if device.index not in (None, torch.accelerator.current_device_index()):
            raise StepError(
                f'backend={str(device)!r} is not available: TorchTPU gives a process one device. Use backend="tpu", '
                "with a process for each chip."
            )
        super().__init__(device)

    @property
    def draws_as_eager(self) -> bool:
        """A program is its eager kernels, traced in order with the generator's state (_internal/export/export.py)."""
        return True

    def check_precision(self, precision: str) -> None:
        refuse_fp16(precision)

    def graph_compiler(self) -> GraphCompiler:
        """It rejects Inductor (_loader.py). Its compiler donates no input, so no copy of a weight can be taken over."""
        from ..compiler.registered import Registered

        # Its cache of traces expects to be called by Dynamo (_internal/compile/_backend.py). XLA's own is apart.
        return Registered(self.device, "tpu", options={"serializable": False})

    def barrier(self) -> None:
        """Recording an event starts what is deferred, and does not wait (csrc/eager/tpu_hooks.cc)."""
        torch.accelerator.current_stream(self.device).record_event()

    def random_state(self) -> Any:
        """The state is on the device. A clone stays there, where reading would wait (csrc/eager/device_gen_impl.cc)."""
        return self._generator().clone_state()

    def set_random_state(self, state: Any) -> None:
        if isinstance(state, Tensor):  # from a checkpoint
            super().set_random_state(state)
        elif state is not None:  # the generator shares what it is given, and would move it on
            self._generator().graphsafe_set_state(state.clone_state())

    def _generator(self) -> Any:
        return device_module("tpu").default_generators[self.device.index]


def refuse_fp16(precision: str) -> None:
    """Autocast would take it, but a TPU's matrix units multiply in bfloat16 (_internal/precision/precision.py)."""
    if precision == "fp16":
        raise StepError(
            'precision="fp16" is not available on a TPU, which has no float16 arithmetic. Use precision="bf16", '
            "which needs no loss scale."
        )


def why_no_tpu() -> str | None:
    """Why torch has no device of that name. TorchTPU registers it only if it finds a chip (_loader.py)."""
    if device_module("tpu") is not None:
        return None
    version = installed_version("torch_tpu")
    if version is None:
        return "TorchTPU is not installed. Run `pip install 'stepfn[torch-tpu]'`; with torch_xla, the backend is 'xla'"
    return (
        f"TorchTPU {version} is installed, but has registered no device. It needs a TPU that this user can open under "
        "/dev/vfio, and TORCH_DEVICE_BACKEND_AUTOLOAD must not be 0"
    )
