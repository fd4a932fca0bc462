import pytest

from tests.onchip.cases import REFERENCE_KERNELS, assert_same, launch_of, reference, results


@pytest.mark.parametrize(
    "target, scale",
    [
        ("ascend_npu", 2),
        pytest.param("ascend_npu", 0, marks=pytest.mark.sweep),
        pytest.param("ascend_npu", 8, marks=pytest.mark.sweep),
        pytest.param("ascend_a5", 2, marks=pytest.mark.sweep),
    ],
)
@pytest.mark.parametrize("name", REFERENCE_KERNELS)
def test_equal_to_the_interpreter(simulator, shared, name, target, scale):
    kernel, signature, constexprs = reference(shared, name, scale)
    compiled = kernel.compile(target, signature, constexprs, multibuffer=True)
    assert compiled.runs_on == "simulator" and compiled.memory.fits
    if not name.startswith(("alloc", "gather", "row_cumsum")):
        assert not compiled.memory.scalar_loops
    grid, arguments = launch_of(name, constexprs)
    assert_same(
        results(compiled, target, grid, arguments), results(kernel, "cpu_sim", grid, arguments, **constexprs)
    )
