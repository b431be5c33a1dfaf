"""The version check, against installations that are nothing but metadata."""

import os
import shlex
import subprocess
import sys

import pytest

from stepfn import StepError
from stepfn.backends import xla_versions
from stepfn.backends.xla_versions import check_versions

# As in the wheel of torch_xla 2.9.0, which does not mention torch.
REQUIRES = ("numpy", 'libtpu==0.0.21; extra == "tpu"', 'tpu-info; extra == "tpu"', 'jax==0.7.1; extra == "pallas"')


def write_metadata(site, package, version, requires=()):
    folder = site / f"{package}-{version}.dist-info"
    folder.mkdir()
    fields = [f"Name: {package}", f"Version: {version}", *(f"Requires-Dist: {line}" for line in requires)]
    (folder / "METADATA").write_text("\n".join(["Metadata-Version: 2.1", *fields, ""]))


def write_file(path, text=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


@pytest.fixture
def refusal(tmp_path):
    """The check's message, or None, where only the given packages can be found: the real torch_xla cannot."""

    def check(env=None, requires=REQUIRES, **changes):
        for package, version in {"torch": "2.9.0", "torch_xla": "2.9.0", **changes}.items():
            if version is not None:
                write_metadata(tmp_path, package, version, requires if package == "torch_xla" else ())
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(sys, "path", [str(tmp_path), os.path.dirname(os.__file__)])
            patch.delitem(sys.modules, "torch_xla", raising=False)
            # A plain dict leaves the process's real environment alone, so no loaded runtime can see a TPU in it.
            patch.setattr(os, "environ", env or {})
            patch.setattr(xla_versions, "PCI_DEVICES", tmp_path / "pci")
            try:
                check_versions()
            except StepError as error:
                return str(error)
        return None

    return check


TPU = {"PJRT_DEVICE": "TPU"}


def test_a_missing_torch_xla_is_told_how_to_install(refusal):
    message = refusal(torch_xla=None)
    assert "pip install torch==2.9.0 torch_xla==2.9.0\n" in message
    assert "pip install torch==2.9.0 'torch_xla[tpu]==2.9.0'" in message


@pytest.mark.parametrize("torch", ["2.13.0+cpu", "2.8.0", "2.90.0", "3.9.0"])
def test_another_minor_version_of_torch_is_refused(refusal, torch):
    message = refusal(torch=torch)
    assert f"Found torch {torch}, torch_xla 2.9.0." in message
    assert message.endswith("pip install torch==2.9.0")


def test_a_patch_release_of_torch_xla_asks_for_a_torch_that_exists(refusal):
    assert refusal(torch_xla="2.8.1").endswith("pip install torch==2.8.0")


def test_a_torch_that_torch_xla_declares_comes_before_its_own_number(refusal):
    assert refusal(requires=["torch (==2.10.1)"]).endswith("pip install torch==2.10.1")


@pytest.mark.parametrize("libtpu", ["0.0.17", "0.0.2", "0.0.210", "0.0.30"])
def test_another_libtpu_is_refused_with_the_fix(refusal, libtpu):
    message = refusal(TPU, libtpu=libtpu)
    assert f"Found torch 2.9.0, torch_xla 2.9.0, libtpu {libtpu}." in message
    assert "    pip install libtpu==0.0.21\n" in message


def test_a_tpu_without_libtpu_is_refused(refusal):
    assert refusal(TPU).endswith("pip install libtpu==0.0.21")


def test_one_command_mends_everything(refusal):
    message = refusal(TPU, torch="2.13.0", libtpu_nightly="0.1.dev20240916")
    assert "libtpu-nightly 0.1.dev20240916" in message
    assert "pip uninstall -y libtpu-nightly && pip install torch==2.9.0 libtpu==0.0.21\n" in message


@pytest.mark.parametrize(("day", "refused"), [("20240916+nightly", False), ("20240917", True)])
def test_libtpu_nightly_is_compared_by_date(refusal, day, refused):
    requires = ["libtpu-nightly ==0.1.dev20240916 ; extra == 'tpu'"]
    assert (refusal(TPU, requires, libtpu_nightly=f"0.1.dev{day}") is not None) == refused


def test_an_odd_pin_stays_one_word_of_the_command(refusal):
    command = refusal(TPU, ["libtpu==0.0.21$HOME&x"]).splitlines()[-1]
    assert command.strip() == f"pip install {shlex.quote('libtpu==0.0.21$HOME&x')}"


@pytest.mark.parametrize(
    "installation",
    [
        {"torch": "2.9.0+cpu"},
        {"torch": "2.9.1+cu128"},
        {"torch": "2.8.0", "torch_xla": "2.8.1"},
        {"torch_xla": "2.9.0+cxx11"},
        {"torch": "2.10.0.dev20250915+cpu"},
        {"torch": "2.10.0a0+git1234abc"},
        {"torch": None},
        {"torch": "2.10.0", "torch_xla": "2.9.0+git5fab705"},
        {"env": TPU, "torch_xla": "2.10.0.dev20251001", "libtpu": "0.0.24"},
        {"env": TPU, "libtpu": "0.0.21"},
        {"env": TPU, "libtpu": "0.0.21.1"},
        {"env": TPU, "libtpu": "0.0.21.dev20250813+nightly"},
        {"env": TPU, "libtpu": "0.0.21", "libtpu_nightly": "0.1.dev20241010+nightly.cleanup"},
        {"env": TPU, "libtpu": "0.0.17", "requires": ()},
        {"env": {**TPU, "TPU_LIBRARY_PATH": "/lib/libtpu.so"}, "libtpu": "0.0.17"},
        {"env": {"PJRT_DEVICE": "CPU"}, "libtpu": "0.0.17"},
        {"libtpu": "0.0.17"},
    ],
    ids=str,
)
def test_what_may_work_is_not_refused(refusal, installation):
    assert refusal(**installation) is None


@pytest.mark.parametrize(
    ("file", "installation"),
    [
        ("torch_xla/__init__.py", {"torch_xla": None}),
        ("torch_xla/lib/libtpu.so", {"libtpu": "0.0.17"}),
        ("libtpu/__init__.py", {}),
    ],
)
def test_files_without_metadata_are_neither_judged_nor_imported(refusal, tmp_path, file, installation):
    write_file(tmp_path / file, "raise AssertionError('imported')")
    assert refusal(TPU, **installation) is None


@pytest.mark.parametrize(
    ("product", "installation", "refused"),
    [
        ("0x0063", {"libtpu": "0.0.17"}, True),
        ("0x0042", {"libtpu": "0.0.17"}, False),  # a network card
        ("0x0063", {"libtpu": "0.0.17", "env": {"PJRT_SELECT_DEFAULT_DEVICE": "0"}}, False),
        ("0x0063", {}, False),  # torch_xla falls back to its CPU device
    ],
)
def test_with_no_device_named_libtpu_matters_only_beside_a_tpu(refusal, tmp_path, product, installation, refused):
    write_file(tmp_path / "pci/0000:00:04.0/vendor", "0x1ae0\n")
    write_file(tmp_path / "pci/0000:00:04.0/device", f"{product}\n")
    assert (refusal(**installation) is not None) == refused


@pytest.mark.skipif(xla_versions.installed_version("torch_xla") is None, reason="needs torch_xla")
def test_the_real_installation_passes_without_being_imported():
    script = (
        "import sys; from stepfn.backends import xla_versions as v; v.check_versions(); "
        "print('torch_xla' in sys.modules, v._pinned('libtpu') is not None)"
    )
    output = subprocess.check_output([sys.executable, "-c", script], env={**os.environ, "PJRT_DEVICE": "CPU"})
    assert output.split() == [b"False", b"True"]
