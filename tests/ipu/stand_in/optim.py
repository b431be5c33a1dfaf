"""`poptorch.optim`: descriptions of an update, in which only what the constructor was given may vary."""

import torch


class Optimizer:
    extras = ("loss_scaling", "accum_type", "max_grad_norm")

    def __init__(self, params, **arguments):
        self.variables = {key for key, value in arguments.items() if value is not None}
        self.loss_scaling, self.accum_type, self.max_grad_norm = 1.0, torch.float32, float("inf")
        for key in self.variables.intersection(self.extras):
            setattr(self, key, arguments[key])
        self.saved = {"ipu_state": None, "ipu_param": None}
        self.upload_pending = False
        super().__init__(params, **{key: arguments[key] for key in self.variables.difference(self.extras)})

    def state_dict(self):
        return {**self.saved, **torch.optim.Optimizer.state_dict(self)}

    def load_state_dict(self, state):
        torch.optim.Optimizer.load_state_dict(self, state)
        if "ipu_state" not in state or "ipu_param" not in state:
            raise RuntimeError("Only IPU optimizer states can be loaded")
        self.saved = {key: state[key] for key in self.saved}
        self.upload_pending = True

    def has_state(self):
        return None not in self.saved.values()


class SGD(Optimizer, torch.optim.SGD):
    pass


class Adam(Optimizer, torch.optim.Adam):
    pass


class AdamW(Optimizer, torch.optim.AdamW):
    pass


class RMSprop(Optimizer, torch.optim.RMSprop):
    extras = ("loss_scaling", "accum_type")
