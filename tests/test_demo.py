import re
import subprocess
import sys

import pytest


def test_the_demo_learns_the_digits():
    pytest.importorskip("sklearn", reason="needs the demo extra")
    result = subprocess.run([sys.executable, "-m", "stepfn", "demo"], capture_output=True, text=True, check=True)
    assert float(re.search(r"accuracy: ([\d.]+)%", result.stdout)[1]) >= 95
    assert "in a plain loop" in result.stdout
    assert "not compiling" not in result.stderr
    notices = [line for line in result.stderr.splitlines() if "is compiling" in line]
    assert len(notices) <= 1  # none if the compile took under three seconds
    assert all(line.startswith("stepfn") for line in notices)
