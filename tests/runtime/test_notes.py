import numpy as np
import pytest

import tilewright as tw
import tilewright.language as tl

SIGNATURE = {"x": "*fp32", "ids": "*i32"}


@tw.jit
def slow(x, ids):
    i = tl.arange(0, 16)
    for _ in tl.range(2, flatten=True):
        tl.store(x + i, tl.load(x + 16 + tl.load(ids + i)) + 3.0)


@tw.jit
def plain(x, ids):
    tl.store(x + tl.arange(0, 16), tl.load(ids + tl.arange(0, 16)))


def test_notes_name_the_line_and_the_reason():
    notes = slow.compile("cpu", SIGNATURE).notes
    assert any(
        "lane by lane" in note and "gathered" in note and "test_notes.py:14  tl.store(x + i" in note
        for note in notes
    )
    assert any(note.startswith("flatten has no effect on cpu: test_notes.py:13") for note in notes)
    assert not any("flatten" in note for note in slow.compile("metax", SIGNATURE).notes)


@pytest.mark.parametrize("target", ["cpu_sim", "cpu", "metax", "ascend_npu", "amd_aie"])
def test_a_dump_has_the_ir_after_each_pass_and_the_code(target, tmp_path, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_DUMP", str(tmp_path / "new"))
    compiled = tw.jit(plain.fn).compile(target, SIGNATURE)
    (folder,) = (tmp_path / "new").iterdir()
    stages = sorted(path.name for path in folder.glob("[0-9][0-9]-*.ir"))
    assert folder.name.startswith(f"plain_{target}") and stages[:2] == ["00-front_end.ir", "01-simplify.ir"]
    assert all((folder / name).read_text() == text for name, text in compiled.executable.files().items())
    assert compiled.notes == [] or target == "ascend_npu"


def test_a_dump_that_cannot_be_written_says_so(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("TILEWRIGHT_DUMP", str(tmp_path / "file"))
    with pytest.raises(tw.CompileError, match="TILEWRIGHT_DUMP"):
        tw.jit(plain.fn)[(1,)](np.zeros(16, np.float32), np.zeros(16, np.int32))
