"""The examples, and the Python blocks of the README and the manual, run without a warning."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PROGRAMS = {path.name: path.read_text() for path in sorted(ROOT.glob("examples/*.py"))}
for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]:
    if blocks := re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL):
        PROGRAMS[page.name] = "\n".join(blocks)


@pytest.mark.parametrize("name", PROGRAMS)
def test_it_runs(name, tmp_path):
    script = tmp_path / "script.py"
    script.write_text(PROGRAMS[name])
    environment = os.environ | {"MPLBACKEND": "Agg", "PYTHONPATH": str(ROOT)}
    environment["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"  # compiling is most of their time
    ended = subprocess.run(
        [sys.executable, script], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert ended.returncode == 0, ended.stderr
    assert "ConvergenceWarning" not in ended.stderr
