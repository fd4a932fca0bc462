from pathlib import Path

import pytest

from tilewright.cli import main
from tilewright.targets import TARGETS

EXAMPLE = Path(__file__).parents[2] / "examples" / "row_gather.py"
EMIT = ["emit", f"{EXAMPLE}:gather_kernel", "--const", "ROWS=4,BLOCK=64"]
EMIT += ["--sig", "table_ptr=*fp32,index_ptr=*i64,out_ptr=*fp32,n_rows=i32,width=i32"]


def test_targets(capsys):
    assert main(["targets"]) == 0
    rows = dict(line.split()[:2] for line in capsys.readouterr().out.splitlines() if line[0] != " ")
    assert rows.keys() == TARGETS.keys() and (rows["cpu"], rows["metax"]) == ("hardware", "source")


@pytest.mark.parametrize(
    ("target", "text"), [("cpu", "void body("), ("metax", "@triton.jit"), ("cpu_sim", "kernel ")]
)
def test_emit(capsys, tmp_path, target, text):
    assert main([*EMIT, "--target", target]) == 0 and text in capsys.readouterr().out
    assert main([*EMIT, "--target", target, "-o", str(tmp_path / "new")]) == 0
    assert any(text in Path(name).read_text() for name in capsys.readouterr().out.split())


def test_emit_reports_bad_input(capsys, tmp_path):
    assert main([*EMIT, "--target", "tpu"]) == 2 and "unknown target 'tpu'" in capsys.readouterr().err
    own = tmp_path / "gather_kernel.py"
    own.write_text(EXAMPLE.read_text())
    assert main(["emit", str(own), *EMIT[2:], "--target", "metax", "-o", str(tmp_path)]) == 2
    assert own.read_text() == EXAMPLE.read_text()
