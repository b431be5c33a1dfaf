"""`python -m tests.null_cuda ARGS` is `python ARGS` on the null driver. It needs gcc and torch's CUDA build."""

import importlib.util
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from . import ROOT


def headers():
    """CUDA's types must be those of torch's runtime. Triton has the files that they include."""
    triton, nvidia = (
        Path(importlib.util.find_spec(name).submodule_search_locations[0]) for name in ("triton", "nvidia")
    )
    return [*(path.parent for path in nvidia.glob("*/include/driver_types.h")), triton / "backends/nvidia/include"]


def build(folder):
    library, includes = folder / "libcuda.so.1", (f"-I{path}" for path in headers())
    flags = ["-std=gnu11", "-O1", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1"]
    subprocess.run(["gcc", *flags, *includes, "-o", library, Path(__file__).with_name("driver.c"), "-ldl"], check=True)
    for name in ("libcuda.so", "libnvidia-ml.so.1"):
        (folder / name).symlink_to(library)
    return library


def main():
    # Tuning means nothing here, so its results must not reach the caches of a real GPU.
    cache = Path(os.environ.get("NULL_CUDA_CACHE", ROOT / ".null_cuda_cache"))
    with tempfile.TemporaryDirectory() as folder:
        settings = {
            "LD_PRELOAD": str(build(Path(folder))),
            "LD_LIBRARY_PATH": os.pathsep.join(filter(None, (folder, os.environ.get("LD_LIBRARY_PATH")))),
            "TRITON_LIBCUDA_PATH": folder,
            "TORCHINDUCTOR_COMPILE_THREADS": "1",  # worker processes hang at exit
            "TORCHINDUCTOR_CACHE_DIR": str(cache / "inductor"),
            "TRITON_CACHE_DIR": str(cache / "triton"),
        }
        return subprocess.run([sys.executable, *sys.argv[1:]], env={**os.environ, **settings}).returncode


sys.exit(main())
