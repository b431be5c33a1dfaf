"""Whether torch, torch_xla and libtpu fit together, told from their metadata: loading a bad mix kills the process."""

from __future__ import annotations

import os
import re
import shlex
from importlib import metadata, util
from pathlib import Path
from typing import NamedTuple

from ..core.errors import StepError

TESTED_VERSION = "2.9.0"  # of both torch and torch_xla
LIBTPU_PACKAGES = ("libtpu", "libtpu-nightly")  # both install the module `libtpu`

PCI_DEVICES = Path("/sys/bus/pci/devices")
GOOGLE_PCI_VENDOR = "0x1ae0"  # its virtual disks and network cards have this vendor too
TPU_PCI_IDS = ("0x0027", "0x0056", "0x005e", "0x0062", "0x0063", "0x006f", "0x0076")


class Mismatch(NamedTuple):
    cause: str
    install: str
    uninstall: tuple[str, ...] = ()
    advice: str = ""


def check_versions() -> None:
    """Raise `StepError` if torch_xla is missing or cannot work with the installed torch or libtpu."""
    torch_xla = installed_version("torch_xla")
    if torch_xla is None and util.find_spec("torch_xla") is None:
        pair = [f"torch=={TESTED_VERSION}", f"torch_xla=={TESTED_VERSION}"]
        raise StepError(
            "The XLA backend needs torch_xla, which is not installed. On Linux, with Python 3.10 to 3.13, run:\n"
            f"    {_pip('install', *pair)}\n"
            f"or, for a TPU:\n    {_pip('install', pair[0], f'torch_xla[tpu]=={TESTED_VERSION}')}"
        )
    # The number of a nightly or a source build does not say what it was built against.
    if torch_xla is None or not _is_release(torch_xla):
        return
    mismatches = [found for found in (_torch_mismatch(torch_xla), _libtpu_mismatch()) if found]
    if mismatches:
        raise StepError(_explain(torch_xla, mismatches))


def installed_version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def describe_installed(*packages: str) -> str:
    versions = {package: installed_version(package) for package in packages}
    return ", ".join(f"{package} {version}" for package, version in versions.items() if version)


def _explain(torch_xla: str, mismatches: list[Mismatch]) -> str:
    command = _pip("install", *(mismatch.install for mismatch in mismatches))
    unwanted = [package for mismatch in mismatches for package in mismatch.uninstall]
    if unwanted:
        command = f"{_pip('uninstall', '-y', *unwanted)} && {command}"
    lines = [
        *(f"torch_xla {torch_xla} {mismatch.cause}." for mismatch in mismatches),
        f"Found {describe_installed('torch', 'torch_xla', *LIBTPU_PACKAGES)}. To mend it, run:",
        f"    {command}",
        *(mismatch.advice for mismatch in mismatches if mismatch.advice),
    ]
    return "\n".join(lines)


def _torch_mismatch(torch_xla: str) -> Mismatch | None:
    torch = installed_version("torch")
    if torch is None or not _is_release(torch):
        return None
    # torch_xla's wheels declare no torch. Each is linked against the torch of its own minor version.
    wanted = _pinned("torch") or f"{_minor(torch_xla)}.0"
    if _minor(torch) == _minor(wanted):
        return None
    return Mismatch(f"needs torch {_minor(wanted)}, and fails to import beside another", f"torch=={wanted}")


def _libtpu_mismatch() -> Mismatch | None:
    pins = [(package, version) for package in LIBTPU_PACKAGES if (version := _pinned(package))]
    if not pins or not _will_load_libtpu_package():
        return None
    package, wanted = pins[0]
    found = {name: version for name in LIBTPU_PACKAGES if (version := installed_version(name))}
    if not found:
        # Unless a TPU was asked for, torch_xla does without. A module with no metadata cannot be judged.
        if "PJRT_DEVICE" not in os.environ or util.find_spec("libtpu") is not None:
            return None
        return Mismatch(f"needs {package} {wanted} to use a TPU, and it is not installed", f"{package}=={wanted}")
    if package in found and _libtpu_release(found[package]) == _libtpu_release(wanted):
        return None
    return Mismatch(
        f"asks for {package} {wanted}, and another can abort the interpreter",
        f"{package}=={wanted}",
        uninstall=tuple(name for name in found if name != package),
        advice="To keep a libtpu that you know to work, set TPU_LIBRARY_PATH to its libtpu.so.",
    )


def _will_load_libtpu_package() -> bool:
    """torch_xla's own order: the user's path, then a library inside its wheel, then the package."""
    bundled = metadata.distribution("torch_xla").locate_file("torch_xla/lib/libtpu.so")
    if os.environ.get("TPU_LIBRARY_PATH") or os.path.isfile(str(bundled)):
        return False
    if "PJRT_DEVICE" in os.environ:
        return os.environ["PJRT_DEVICE"].split("_")[0] == "TPU"
    return os.environ.get("PJRT_SELECT_DEFAULT_DEVICE") != "0" and any(map(_is_tpu, PCI_DEVICES.glob("*")))


def _is_tpu(device: Path) -> bool:
    try:
        vendor, product = ((device / name).read_text().strip() for name in ("vendor", "device"))
    except OSError:
        return False
    return vendor == GOOGLE_PCI_VENDOR and product in TPU_PCI_IDS


def _pinned(package: str) -> str | None:
    """The version of `package` that torch_xla asks for with `==`, in any extra."""
    for requirement in metadata.requires("torch_xla") or ():
        pin = re.match(r"([\w.-]+)[\s(]*==\s*([^\s;,)]+)", requirement)
        if pin and pin[1].lower().replace("_", "-") == package:
            return pin[2]
    return None


def _is_release(version: str) -> bool:
    return re.fullmatch(r"\d+(\.\d+)+(\.post\d+)?(\+(?!git).+)?", version) is not None


def _minor(version: str) -> str:
    return ".".join(version.split(".")[:2])


def _libtpu_release(version: str) -> list[str]:
    """0.0.21 for its patches (0.0.21.1) and nightlies too; the date is kept in libtpu-nightly's 0.1.dev20240916."""
    return re.findall(r"\d+", version.partition("+")[0])[:3]


def _pip(*arguments: str) -> str:
    return shlex.join(["pip", *arguments])
