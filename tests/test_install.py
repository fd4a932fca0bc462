"""Installs the package as a user would, outside the checkout, and runs the demo."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]

pytestmark = pytest.mark.sweep


@pytest.mark.parametrize(
    ("origin", "extra"), [("wheel", ""), ("git", ""), ("wheel", "[torch]"), ("git", "[serve]")]
)
def test_the_demo_runs(tmp_path, origin, extra):
    def run(*command):
        environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        return subprocess.check_output(command, cwd=tmp_path, env=environment, text=True)

    run(sys.executable, "-m", "venv", "venv")
    pip, location = tmp_path / "venv/bin/pip", f"git+file://localhost{ROOT}"
    if origin == "wheel":
        run(pip, "wheel", "--quiet", "--no-deps", ROOT)
        location = next(tmp_path.glob("tilewright-*.whl")).as_uri()
    run(
        pip,
        "install",
        "--quiet",
        "--no-compile",
        "--constraint",
        ROOT / "requirements-dev.txt",
        f"tilewright{extra} @ {location}",
    )
    assert run(tmp_path / "venv/bin/tilewright", "demo").count("agrees") == 4
    assert list(tmp_path.glob("venv/lib/*/site-packages/tilewright/py.typed"))
    run(tmp_path / "venv/bin/python", "-c", "import pto_wsp, pto.rt.npu")
