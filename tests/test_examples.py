import pytest
import torch

from examples.flash_attention import attention
from examples.matmul import matmul
from examples.row_gather import gather_rows
from tilewright.tolerances import assert_close


@pytest.mark.parametrize("transposed", [False, True])
def test_matmul(device, transposed):
    a, b = torch.randn(130, 150, device=device), torch.randn(150, 270, device=device)
    b = b.T.contiguous().T if transposed else b
    assert_close(matmul(a, b, torch.empty(130, 270, device=device)), a.double() @ b.double())


def test_row_gather(device):
    table, index = torch.randn(50, 1500, device=device), torch.randint(50, (9,), device=device)
    assert torch.equal(gather_rows(table, index, torch.empty(9, 1500, device=device)), table[index])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_flash_attention(device, dtype):
    q, k, v = torch.randn(3, 2, 150, 64, device=device).to(dtype)
    expected = torch.nn.functional.scaled_dot_product_attention(
        q.double(), k.double(), v.double(), is_causal=True
    )
    assert_close(attention(q, k, v, torch.empty_like(q)), expected)
