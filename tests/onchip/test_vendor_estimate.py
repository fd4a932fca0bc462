from benchmarks.onchip_memory import HOLDOUT, accuracy


def assert_accurate(rows):
    agreement, median_error, *_ = rows
    assert agreement.value >= 95 and median_error.value <= 10


def test_the_reference_kernels(shared):
    assert_accurate(accuracy("reference", shared / "data/ub_kernels.py", shared / "data/ub_verdicts.json"))


def test_the_held_out_kernels():
    assert_accurate(accuracy("held out", HOLDOUT / "kernels.py", HOLDOUT / "verdicts.json"))
