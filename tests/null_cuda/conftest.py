import pytest

from . import IS_LOADED


@pytest.fixture(autouse=True)
def null_driver():
    if not IS_LOADED:
        pytest.skip("needs the null CUDA driver: run `nox -s cuda`")
