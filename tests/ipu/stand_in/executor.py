import contextlib
import copy

import torch
from torch import nn

from . import optim, update, wrapping
from .machine import Error, machine
from .options import ConnectionType, Options, OutputMode, ReductionType
from .tape import Tape, flat, mapped

NARROWED = {torch.int64: torch.int32, torch.float64: torch.float32}


def trainingModel(model, options=None, optimizer=None):
    if wrapping.is_wrapped(model):
        raise RuntimeError("The model has already been wrapped")
    return PoplarExecutor(model, options, optimizer or optim.SGD(model.parameters(), lr=0.01))


def inferenceModel(model, options=None):
    return PoplarExecutor(model, options, None)


def on_device(tensor):
    """Integers lose their upper half. Floats compute in float32, since old CPU kernels lack float16."""
    if tensor.is_complex() or tensor.dtype == torch.bfloat16:
        raise Error(f"Unsupported input type {tensor.dtype}")
    tensor = tensor.detach().clone()
    return (
        tensor.float() if tensor.is_floating_point() else tensor.int().long() if tensor.dtype == torch.long else tensor
    )


def named_tensors(model):
    return {**dict(model.named_parameters()), **dict(model.named_buffers())}


def check_inputs(old, new):
    if type(old) is not type(new):
        raise Error("Type mismatch")
    if isinstance(old, torch.Tensor):
        if old.shape != new.shape or old.dtype != new.dtype:
            raise Error("Shape mismatch" if old.shape != new.shape else "Data type mismatch")
    elif isinstance(old, dict):
        if old.keys() != new.keys():
            raise Error("Keys mismatch")
        check_inputs(tuple(old.values()), tuple(new[key] for key in old))
    elif isinstance(old, (list, tuple)):
        if isinstance(old, list) and flat(old):
            old, new = flat(old), flat(new)
        if len(old) != len(new):
            raise Error("Length mismatch")
        for pair in zip(old, new):
            check_inputs(*pair)
    elif old != new:
        raise Error("Value mismatch")


class PoplarExecutor:
    def __init__(self, model, options, optimizer):
        options = Options() if options is None else options
        if not isinstance(options, Options):
            raise Error("Invalid type for options")
        options._freeze()
        self.options = machine.last_options = options.clone()
        self.model, self._traced_model = model, copy.copy(model)
        self._training, self._optimizer = optimizer is not None, None
        self._tape, self._stale, self._moments = None, False, {}
        self._random = [getattr(options, "random_seed", 0)]
        if options.defaultOutputMode():
            self.options.outputMode(OutputMode.Final if self._training else OutputMode.All)
        self._per_update = options.Training.gradient_accumulation * options.replication_factor
        self._factor = options.device_iterations * self._per_update
        if self._training:
            self.setOptimizer(optimizer)
            wrapping.wrap(model, self)
        elif options.Training.gradient_accumulation != 1:
            raise Error("gradientAccumulation must be 1 for inference")

    def __call__(self, *args):
        assert self.options.connection_type != ConnectionType.Never, "The device is offline"
        self.compile(*args)
        if not self.isAttachedToDevice():
            self.attachToDevice()
        check_inputs(self._signature, args)
        self._upload_optimizer_state()
        machine.runs += 1
        self._random = [self._random[0], sum(self._random[1:]) + 1]
        chunks = iter([self._chunk(args, index) for index in range(self._factor)])
        outputs = []
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(sum(self._random))
            for _ in range(self.options.device_iterations):
                outputs += self._iteration([next(chunks) for _ in range(self._per_update)])
        self._stale = self._training
        return self._joined(outputs)

    def compile(self, *args):
        if self.isCompiled():
            return
        inputs = self._chunk(args, 0)
        tape = Tape()
        with self._device_tensors() as self._placeholders, torch.random.fork_rng(devices=[]), torch.enable_grad():
            before = {name: tensor.clone() for name, tensor in self._traced_model.named_buffers()}
            with tape:
                self._outputs = self._traced_model(*inputs)
            edited = any(not torch.equal(self._placeholders[name], value) for name, value in before.items())
        if edited and self.options.replication_factor > 1:
            raise Error("Buffers cannot be updated in place with replicas")
        if self._training:
            self._loss = tape.final_loss(self._outputs)
            names = {id(param): name for name, param in self._traced_model.named_parameters()}
            groups = enumerate(self._optimizer.param_groups)
            self._group_of = {names[id(param)]: index for index, group in groups for param in group["params"]}
            self._hyperparameters = copy.deepcopy(self._description.groups)
        machine.acquire(self)
        machine.compiles += 1
        self._tape, self._inputs, self._signature = tape, flat(inputs), args
        self._on_attach()

    def isCompiled(self):
        return self._tape is not None

    def isAttachedToDevice(self):
        return self in machine.attached

    def attachToDevice(self):
        self._require_compiled()
        if self.isAttachedToDevice():
            raise Error("Device is already attached")
        machine.acquire(self)
        self._on_attach()

    def detachFromDevice(self):
        self._require_compiled()
        if not self.isAttachedToDevice():
            raise Error("Device is not attached")
        self.copyWeightsToHostIfNeeded()
        self._download_optimizer_state()
        machine.attached.discard(self)
        self._weights, self._moments = None, {}

    def destroy(self):
        if not self.isCompiled():
            return
        if self.isAttachedToDevice():
            self.detachFromDevice()
        self._tape = None
        if self._training:
            wrapping.unwrap(self.model)

    def copyWeightsToHostIfNeeded(self):
        stale = self._stale
        if stale:
            self.copyWeightsToHost()
        return stale

    def copyWeightsToHost(self):
        self._require_compiled()
        self._stale = False
        machine.pulls += 1
        for name, tensor in named_tensors(self._traced_model).items():
            wrapping.storage_of(tensor).copy_(self._weights[name].detach())

    def copyWeightsToDevice(self):
        self._require_compiled()
        self._stale = False
        machine.pushes += 1
        tensors = {name: wrapping.storage_of(tensor) for name, tensor in named_tensors(self._traced_model).items()}
        self._halves = {name for name, tensor in tensors.items() if tensor.dtype == torch.half}
        self._weights = {
            name: on_device(tensor).requires_grad_(self._placeholders[name].requires_grad)
            for name, tensor in tensors.items()
        }
        if not isinstance(self._optimizer, optim.Optimizer):
            self._moments = {}

    def setOptimizer(self, optimizer):
        description = update.describe(optimizer)
        if self.isCompiled():
            update.check_replacement(self._description, description)
            if description != self._description:
                self._hyperparameters = copy.deepcopy(description.groups)
        self._optimizer, self._description = optimizer, description
        if isinstance(optimizer, optim.Optimizer):
            optimizer.state_dict = self._optimizer_state_dict
        if self.isAttachedToDevice():
            self._upload_optimizer_state()

    @property
    def rng_state(self):
        self._require_compiled()
        return self._random

    @rng_state.setter
    def rng_state(self, state):
        self._require_compiled()
        self._random = state.copy()

    def _require_compiled(self):
        if not self.isCompiled():
            raise Error("The model has not been compiled or has been destroyed")

    def _on_attach(self):
        self.copyWeightsToDevice()
        if isinstance(self._optimizer, optim.Optimizer):
            self._optimizer.upload_pending = True
            self._upload_optimizer_state()

    def _optimizer_state_dict(self):
        self._download_optimizer_state()
        return optim.Optimizer.state_dict(self._optimizer)

    def _download_optimizer_state(self):
        optimizer = self._optimizer
        if isinstance(optimizer, optim.Optimizer) and self.isAttachedToDevice() and not optimizer.upload_pending:
            rates = torch.tensor([group["lr"] for group in self._hyperparameters], dtype=torch.float64)
            optimizer.saved = {"ipu_state": copy.deepcopy(self._moments), "ipu_param": {"learningRate": rates}}

    def _upload_optimizer_state(self):
        """The saved learning rates come back with the moments, over any that were set in between."""
        optimizer = self._optimizer
        if not getattr(optimizer, "upload_pending", False):
            return
        optimizer.upload_pending = False
        if optimizer.has_state():
            self._moments = copy.deepcopy(optimizer.saved["ipu_state"])
            for group, rate in zip(self._hyperparameters, optimizer.saved["ipu_param"]["learningRate"].tolist()):
                group["lr"] = rate

    @contextlib.contextmanager
    def _device_tensors(self):
        model = self._traced_model
        originals = named_tensors(model)
        wrapping.unwrap(model)
        twins = {}
        for tensor in originals.values():
            twin = on_device(tensor)
            twins[id(tensor)] = nn.Parameter(twin, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else twin
        slots = [slot for module in model.modules() for slot in (module._parameters, module._buffers)]
        held = [(slot, name, tensor) for slot in slots for name, tensor in slot.items() if tensor is not None]
        for slot, name, tensor in held:
            slot[name] = twins[id(tensor)]
        try:
            yield {name: twins[id(tensor)] for name, tensor in originals.items()}
            if any(slot[name] is not twins[id(tensor)] for slot, name, tensor in held):
                raise Error("A parameter or buffer is reassigned within the model")
        finally:
            for slot, name, tensor in held:
                slot[name] = tensor
            wrapping.rewrap(model)

    def _chunk(self, args, index):
        def part(tensor):
            assert (len(tensor) if tensor.ndim else 1) % self._factor == 0, "Invalid batch dimension"
            if not tensor.numel():
                raise Error("Zero-sized tensors are not supported")
            return on_device(tensor.chunk(self._factor)[index] if tensor.ndim else tensor)

        return mapped(part, args)

    def _iteration(self, chunks):
        weights = [(self._placeholders[name], value) for name, value in self._weights.items()]
        trained = {name: value for name, value in self._weights.items() if value.requires_grad}
        outputs, sums = [], {}
        for chunk in chunks:
            look_up = self._tape.replay([*weights, *zip(self._inputs, flat(chunk))])
            outputs.append([tensor.detach().clone() for tensor in flat(look_up(self._outputs))])
            if self._training:
                scale = torch.full_like(self._loss, self._description.loss_scaling)
                grads = torch.autograd.grad(look_up(self._loss), list(trained.values()), scale, allow_unused=True)
                for name, grad in zip(trained, grads):
                    if grad is not None:
                        sums[name] = sums.get(name, 0) + (grad.half().float() if name in self._halves else grad)
        if self._training:
            self._update(sums)
        return outputs

    def _update(self, sums):
        averaged = self.options.Training.accumulation_and_replication_reduction_type == ReductionType.Mean
        divisor = self._description.loss_scaling * (self._per_update if averaged else 1)
        grads = {name: grad / divisor for name, grad in sums.items()}
        description = self._description._replace(groups=self._hyperparameters)
        weights = {name: value.detach() for name, value in self._weights.items()}
        update.apply(description, weights, grads, self._group_of, self._moments, divisor)
        for name in self._halves:
            weights[name].copy_(weights[name].half())

    def _joined(self, outputs):
        if self.options.output_mode == OutputMode.Final:
            outputs = outputs[-self.options.replication_factor :]
        elif self.options.output_mode != OutputMode.All:
            raise NotImplementedError("The stand-in has the output modes All and Final")
        columns = zip(*outputs)

        def join(_):
            column = next(columns)
            joined = column[0] if len(column) == 1 else torch.cat([torch.atleast_1d(item) for item in column])
            joined = joined.to(NARROWED.get(joined.dtype, joined.dtype))
            joined.backward = refuse_backward
            return joined

        return mapped(join, self._outputs)


def refuse_backward():
    raise Error("backward() cannot be called explicitly")
