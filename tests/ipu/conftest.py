"""These tests use the real poptorch where it is installed, and otherwise the stand-in."""

import importlib
import importlib.util
import sys
import weakref

import pytest

from stepfn.ipu.lifecycle import IpuStep

from . import stand_in

HAS_SDK = importlib.util.find_spec("poptorch") is not None


@pytest.fixture(autouse=True)
def poptorch(monkeypatch):
    if HAS_SDK:
        return importlib.import_module("poptorch")
    stand_in.machine.reset()
    monkeypatch.setitem(sys.modules, "poptorch", stand_in)
    return stand_in


@pytest.fixture
def machine():
    if HAS_SDK:
        pytest.skip("needs the stand-in's counters and its single device")
    return stand_in.machine


@pytest.fixture(autouse=True)
def free_the_device(monkeypatch):
    """A failed test keeps its steps alive, and they would keep the next test from the device."""
    steps, build = [], IpuStep.__init__

    def recorded(self, *args, **kwargs):
        build(self, *args, **kwargs)
        steps.append(weakref.ref(self))

    monkeypatch.setattr(IpuStep, "__init__", recorded)
    yield
    for step in steps:
        if step() is not None:
            IpuStep.close(step())
