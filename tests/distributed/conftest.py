"""Every test in this folder runs in two real processes, joined over gloo on loopback, under a time limit."""

import concurrent.futures
import contextlib
import datetime
import gc
import multiprocessing
import os
import sys
import tempfile
import warnings
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from ..harness import CAN_COMPILE, interpret, seed

SECONDS_PER_TEST = 120
workers = []


def as_a_rank(rank, folder, kernels, test, arguments):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    warnings.filterwarnings("ignore", "stepfn skipped")
    torch.set_num_threads(1)
    seed(0)
    store, timeout = Path(folder, "store").as_uri(), datetime.timedelta(seconds=SECONDS_PER_TEST)
    dist.init_process_group("gloo", init_method=store, rank=rank, world_size=2, timeout=timeout)
    try:
        with (
            contextlib.nullcontext() if kernels else mock.patch("stepfn.compiler.inductor.Inductor.compile", interpret)
        ):
            test(**arguments)
    except pytest.fail.Exception as failure:  # it cannot be sent back
        raise AssertionError(str(failure)) from failure
    finally:
        gc.collect()
        dist.destroy_process_group()
        forget_meshes()


def forget_meshes():
    """DTensor's caches take a later test's mesh for an equal one whose process group has gone."""
    from torch.distributed.tensor import DTensor, debug

    if hasattr(debug, "_clear_sharding_prop_cache"):
        debug._clear_sharding_prop_cache()
    else:  # torch 2.9
        DTensor._op_dispatcher.sharding_propagator.propagate_op_sharding.cache.cache_clear()


def stop_workers():
    for worker in workers:
        worker.shutdown(wait=False)
    workers.clear()
    for child in multiprocessing.active_children():
        child.kill()


@pytest.fixture(autouse=True, scope="package")
def two_processes():
    if not CAN_COMPILE:
        pytest.skip("DDP and FSDP2 need torch 2.9")
    yield
    stop_workers()


def pytest_pyfunc_call(pyfuncitem):
    if not workers:
        context = multiprocessing.get_context("spawn")
        workers.extend(concurrent.futures.ProcessPoolExecutor(1, context) for _ in range(2))
    test = pyfuncitem.obj
    arguments = {name: pyfuncitem.funcargs[name] for name in test.__code__.co_varnames[: test.__code__.co_argcount]}
    kernels = bool(pyfuncitem.config.getoption("--all-kernels") or pyfuncitem.get_closest_marker("kernels"))
    with tempfile.TemporaryDirectory() as folder:
        job = (folder, kernels, test, arguments)
        runs = [worker.submit(as_a_rank, rank, *job) for rank, worker in enumerate(workers)]
        try:
            for run in concurrent.futures.as_completed(runs, SECONDS_PER_TEST):
                run.result()
        except BaseException:
            stop_workers()
            raise
    return True
