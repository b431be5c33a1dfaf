import re
import subprocess
import sys

import pytest

# `python -m stepfn`, with a notice that comes while the progress bar is showing, however fast the machine is.
NOTICE_AT_ONCE = """
import runpy, stepfn.parts.report
stepfn.parts.report.SECONDS_BEFORE_NOTICE = 0
runpy.run_module("stepfn", run_name="__main__")
"""


@pytest.mark.long
def test_the_demo_learns_the_digits():
    pytest.importorskip("sklearn", reason="needs the demo extra")
    result = subprocess.run([sys.executable, "-c", NOTICE_AT_ONCE, "demo"], capture_output=True, text=True, check=True)
    assert float(re.search(r"accuracy: ([\d.]+)%", result.stdout)[1]) >= 95
    assert "in a plain loop" in result.stdout
    assert "not compiling" not in result.stderr
    (notice,) = (line for line in result.stderr.splitlines() if "is compiling" in line)
    assert notice.startswith("stepfn")
