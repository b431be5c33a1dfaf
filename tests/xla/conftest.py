import pytest

from ..conftest import UNAVAILABLE


@pytest.fixture(autouse=True)
def torch_xla():
    return pytest.importorskip("torch_xla", reason=UNAVAILABLE["xla"])


@pytest.fixture
def metrics(torch_xla):
    import torch_xla.debug.metrics as module

    return module
