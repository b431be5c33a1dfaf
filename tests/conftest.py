import collections
import gc
import importlib.util
import os
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

from . import accelerators, gpu_stand_in, null_cuda
from .accelerators import STAND_IN
from .harness import CAN_COMPILE, Setup, interpret, seed

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=25, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

torch.set_num_threads(1)  # the tests run in parallel; those about threads set their own
os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")

SLOW = Path(__file__).with_name("slow.txt")
NO_STAND_IN = "needs a device that is registered from Python: run `nox -s accelerators`"
if STAND_IN:
    accelerators.install()  # before any backward pass

# A new backend joins the contract suite with a line here.
UNAVAILABLE = {
    "cpu": None,
    "cuda": None if torch.cuda.is_available() else "needs a CUDA GPU, or `nox -s cuda`",
    "mps": None if torch.backends.mps.is_available() else "needs an Apple GPU",
    "xla": None if importlib.util.find_spec("torch_xla") else "needs torch_xla: run `nox -s xla`",
    **{name: None if name == STAND_IN else NO_STAND_IN for name in accelerators.NAMES},
}
os.environ.setdefault("PJRT_DEVICE", "CPU")  # left unset, torch_xla goes looking for a TPU
# Each cached program holds dozens of memory mappings, and the default of 2,048 can pass Linux's limit and crash.
os.environ.setdefault("XLA_COMPILATION_CACHE_SIZE", "512")
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")  # LLVM's passes are most of these tests' time
if UNAVAILABLE["xla"] is None:
    importlib.import_module("torch_xla").device()  # before any backward pass


def pytest_addoption(parser):
    parser.addoption(
        "--all-kernels",
        action="store_true",
        help="generate code for every traced graph; by default only tests marked `kernels` do, to save time",
    )
    parser.addoption(
        "--cases",
        choices=("quick", "first", "all"),
        default="quick",
        help="which cases to run of a test that compiles or starts ranks; `quick` is `first` without tests/slow.txt",
    )


def pytest_collection_modifyitems(config, items):
    choose_for_the_stand_in(config, items)
    if null_cuda.IS_LOADED:
        skip_those_that_need_values(items)
    # A case that is asked for by name always runs.
    if config.getoption("--cases") != "all" and not any("[" in argument for argument in config.args):
        named = any("::" in argument for argument in config.args)
        slow = SLOW.read_text().splitlines() if config.getoption("--cases") == "quick" and not named else ()
        for item in later_cases(items) | {item for item in items if item.nodeid in slow}:
            item.add_marker(pytest.mark.skip("a long test, or a later case of one; run `pytest --cases=all`"))


def choose_for_the_stand_in(config, items):
    """A process that has one runs the tests on it, and no others."""
    on_it = set()
    for item in items:
        mark, given = item.get_closest_marker("stand_in"), getattr(item, "callspec", None) and item.callspec.params
        backends = [value.backend for value in (given or {}).values() if isinstance(value, Setup)]
        if STAND_IN in (backends if mark is None else mark.args or accelerators.NAMES):
            on_it.add(item)
        elif mark is not None:
            item.add_marker(pytest.mark.skip(NO_STAND_IN))
    if STAND_IN:
        config.hook.pytest_deselected(items=[item for item in items if item not in on_it])
        items[:] = [item for item in items if item in on_it]


def later_cases(items):
    """All but the first of each test's slow cases, for each backend and mode. A mark can say otherwise."""
    seen, later = set(), {item for item in items if item.get_closest_marker("long")}
    for item in sorted(items, key=lambda item: not item.get_closest_marker("kernels")):
        given = getattr(item, "callspec", None) and item.callspec.params
        setups = tuple(value for value in (given or {}).values() if isinstance(value, Setup))
        compiles = any(setup.compile or setup.backend == "xla" for setup in setups)
        if compiles or {"cpu", "graphs"} & set(item.fixturenames) or item.path.parent.name == "distributed":
            key = item.path, item.originalname, setups, (given or {}).get("graphs")
            later.update([item] if key in seen and not item.get_closest_marker("kernels") else [])
            seen.add(key)
    return later


def skip_those_that_need_values(items):
    needs_values = set(null_cuda.NEEDS_VALUES.read_text().split())
    for item in items:
        on_cuda = "cuda" in item.name.partition("[")[2]
        if item.path.parent.name != "null_cuda" and (not on_cuda or {item.originalname, item.name} & needs_values):
            item.add_marker(pytest.mark.skip("needs values, which the null CUDA driver does not compute"))


def pytest_collection_finish():
    gc.freeze()  # or every full collection walks all that torch and the other libraries have imported
    gc.set_threshold(50_000)


def pytest_terminal_summary(terminalreporter):
    reasons = collections.Counter(report.longrepr[2] for report in terminalreporter.stats.get("skipped", []))
    for reason, count in reasons.most_common():
        terminalreporter.write_line(f"{count} tests. {reason}")


def setups(modes):
    for backend, missing in UNAVAILABLE.items():
        for compile in modes:
            reason = missing or (None if CAN_COMPILE or not compile else "compiling needs torch 2.9")
            marks = pytest.mark.skipif(reason is not None, reason=reason or "")
            yield pytest.param(Setup(backend, compile), id=f"{backend}-compile={compile}", marks=marks)


@pytest.fixture(params=setups([False, "auto"]))
def setup(request):
    """Every backend, eager and with the default compile mode."""
    return request.param


@pytest.fixture(params=setups([False, "auto", True]))
def any_setup(request):
    return request.param


@pytest.fixture(params=setups(["auto"]))
def compiled(request):
    return request.param


@pytest.fixture
def cpu():
    """The default compile mode on the CPU, for what only the CPU does."""
    if not CAN_COMPILE:
        pytest.skip("compiling needs torch 2.9")
    return Setup("cpu", "auto")


@pytest.fixture(params=["stand-in", "cuda"])
def graphs(request, monkeypatch):
    """`compile="graphs"` on a GPU, and on the CPU with a stand-in for CUDA's graphs."""
    missing = UNAVAILABLE["cuda"] if request.param == "cuda" else None if CAN_COMPILE else "compiling needs torch 2.9"
    if missing:
        pytest.skip(missing)
    if request.param == "stand-in":
        gpu_stand_in.install(monkeypatch)
    return Setup("cuda" if request.param == "cuda" else "cpu", "graphs")


@pytest.fixture
def two_threads():
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(1)


@pytest.fixture(params=setups([False]))
def backend(request):
    return request.param.backend


@pytest.fixture(autouse=True)
def seeded():
    seed(0)


@pytest.fixture(autouse=True)
def interpreted_graphs(request):
    """Capture, guard and trace as usual, but run the traced graph on torch's eager kernels."""
    with pytest.MonkeyPatch.context() as patch:
        generates = request.config.getoption("--all-kernels") or request.node.get_closest_marker("kernels")
        if CAN_COMPILE and (STAND_IN or not generates):
            patch.setattr("stepfn.compiler.inductor.Inductor.compile", interpret)
        if STAND_IN == "tpu" and not (generates or request.node.get_closest_marker("stand_in")):
            patch.setattr("tests.accelerators.torch_tpu.traces_again", False)
        if CAN_COMPILE and "monkeypatch" in request.fixturenames:  # a saved program would hide a fault, or spread it
            patch.setattr("stepfn.compiler.saved._path", lambda *_: None)
        yield
