"""Ways to train under DistributedDataParallel. The hand-written loops use `no_sync` inside a window."""

from functools import partial

from torch.nn.parallel import DistributedDataParallel

from . import recipes


def under_ddp(recipe, model, workload):
    return recipe(DistributedDataParallel(model, gradient_as_bucket_view=True), workload)


RECIPES = {name: partial(under_ddp, recipe) for name, recipe in recipes.RECIPES.items() if "finite" not in name}
