import random

import numpy as np
import pytest
import torch

import tilewright as tw
from tilewright.ops import OutOfPages, PagedKVAllocator, alloc_decode, alloc_extend
from tilewright.ops.kv.slots import Requests, launch_decode, launch_extend


def model_extend(prefix_lens, seq_lens, last_loc, free_pages, page_size):
    pages, slots = iter(free_pages), []
    for before, after, slot in zip(prefix_lens, seq_lens, last_loc):
        for position in range(before, after):
            slot = slot + 1 if position % page_size else next(pages) * page_size
            slots.append(slot)
    return slots


@pytest.fixture
def ints(device):
    return lambda values, dtype=torch.int64: torch.tensor(values, dtype=dtype, device=device)


def test_the_three_parts(ints):
    out = ints([-7] * 19)
    alloc_extend(
        ints([2, 0, 5, 4, 1]), ints([3, 4, 14, 4, 4]), ints([41, -1, 80, 99, 120]), ints([7, 3, 9, 5]), out, 4
    )
    assert out.tolist() == [42, 28, 29, 30, 31, 81, 82, 83, 12, 13, 14, 15, 36, 37, 121, 122, 123, -7, -7]


@pytest.mark.parametrize("seed", range(6))
def test_against_a_model(ints, seed):
    rng = random.Random(seed)
    page_size, dtype = [1, 3, 16, 5000, 16, 3][seed], [torch.int64, torch.int32][seed % 2]
    batch = [1, 5, 600, 9, 64, 257][seed]
    before = [rng.choice([0, rng.randrange(9000)]) for _ in range(batch)]
    after = [n + rng.choice([0, 1, rng.randrange(40), rng.randrange(60000 // batch)]) for n in before]
    last = [rng.randrange(99) * page_size + (n - 1) % page_size if n else -1 for n in before]
    free = rng.sample(range(100, 100000), 70000)
    expected = model_extend(before, after, last, free, page_size)
    unaligned = [
        ints([0, *values], dtype)[1:] for values in (before, after, last, free, [-7] * (len(expected) + 3000))
    ]
    assert alloc_extend(*unaligned, page_size).tolist() == expected + [-7] * 3000

    lengths = [rng.choice([0, n + 1, n + 1]) for n in before]
    slots = iter(model_extend([max(n - 1, 0) for n in lengths], lengths, last, free, page_size))
    out = alloc_decode(ints(lengths, dtype), *unaligned[2:], page_size)
    assert out[:batch].tolist() == [next(slots) if n else 0 for n in lengths]


def test_the_token_count_causes_no_compile(ints):
    def step(batch, tokens):
        alloc_extend(
            ints([0] * batch),
            ints([tokens] * batch),
            ints([-1] * batch),
            ints([*range(999)]),
            ints([0] * (batch * tokens)),
            16,
        )

    step(2, 5)
    compiles = tw.cache_info().compiles
    for batch, tokens in [(1, 1), (16, 16), (3, 1000), (300, 2)]:
        step(batch, tokens)
    assert tw.cache_info().compiles == compiles


def test_faulty_data_is_found(ints):
    good = {
        "prefix_lens": [0, 2],
        "seq_lens": [5, 3],
        "last_loc": [-1, 9],
        "free_pages": [1, 3],
        "out_indices": [0] * 6,
    }
    for error, message, change in [
        (OutOfPages, "2 pages are needed", {"free_pages": [1]}),
        (ValueError, "room for 5 slots", {"out_indices": [0] * 5}),
        (ValueError, "request 1 cannot grow", {"seq_lens": [5, 1]}),
        (ValueError, r"last_loc must be of shape \(2,\)", {"last_loc": [1]}),
    ]:
        arrays = {name: ints(values) for name, values in (good | change).items()}
        with pytest.raises(error, match=message):
            alloc_extend(**arrays, page_size=4, validate=True)
        assert not arrays["out_indices"].any()


@pytest.mark.parametrize("seed", range(8))
def test_unchecked_data_stays_in_bounds(seed):
    """The interpreter faults on any access outside an array."""
    rng = np.random.default_rng(seed)
    lengths = rng.choice([-(2**62), -5, 0, 3, 40, 2**31, 2**40, 2**63 - 1][seed % 2 : 8 - seed % 4], (3, 70))
    free, out = np.arange(5), np.full(300, -7)
    with tw.target("cpu_sim"), pytest.MonkeyPatch.context() as patch:
        patch.setenv("TILEWRIGHT_RACES", "off")
        launch_extend(Requests(**dict(zip("abc", lengths))), free, out, 4)
        launch_decode(Requests(**dict(zip("ab", lengths))), free, out, 4)
    assert (out != -7).any()


def test_the_allocator_never_shares_a_page(device, ints):
    rng, allocator, owners = random.Random(0), PagedKVAllocator(40, 4, device), {}
    for step in range(60):
        chosen = rng.sample(range(8), 3)
        before = [len(owners.get(b, [])) for b in chosen]
        last = ints([owners[b][-1] if b in owners else -1 for b in chosen])
        after = [n + (1 if step % 2 else rng.randrange(1, 20)) for n in before]
        available, needed = (
            allocator.available_pages,
            sum(tw.cdiv(a, 4) - tw.cdiv(b, 4) for a, b in zip(after, before)),
        )
        try:
            if step % 2:
                slots = allocator.alloc_decode(ints(after), last).tolist()
            else:
                slots = allocator.alloc_extend(ints(before), ints(after), last, before, after).tolist()
        except OutOfPages:
            assert needed > available == allocator.available_pages
            victim = owners.pop(rng.choice(list(owners)))
            allocator.free(ints(victim + victim))
            allocator.free(ints([*victim, 0, -1]))
            continue
        for b, count in zip(chosen, np.subtract(after, before)):
            owners[b], slots = owners.get(b, []) + slots[:count], slots[count:]
        pages = [slot // 4 for own in owners.values() for slot in own[::4]]
        assert len(set(pages)) == len(pages) == 39 - allocator.available_pages and 0 not in pages
        assert all(slot == own[k - k % 4] + k % 4 for own in owners.values() for k, slot in enumerate(own))
    allocator.free_pages(range(40))
    assert allocator.available_pages == 39


@pytest.mark.gpu
def test_the_allocator_never_waits_when_given_host_lengths_and_replays():
    allocator = PagedKVAllocator(6, 4, "cuda")
    zero, lengths, last = (torch.tensor(v, device="cuda") for v in ([0, 0], [5, 0], [3, -1]))
    allocator.free(allocator.alloc_extend(zero, lengths, last, [0, 0], [5, 0]))
    allocator.free(allocator.alloc_decode(lengths, last, [5, 0]))
    assert allocator.available_pages == 5
    torch.cuda.set_sync_debug_mode("error")
    try:
        allocator.free(allocator.alloc_extend(zero, lengths, last, [0, 0], [5, 0]))
        allocator.alloc_decode(lengths, last, [5, 0])
    finally:
        torch.cuda.set_sync_debug_mode("default")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        slots = allocator.alloc_decode(lengths, last)
    lengths.copy_(torch.tensor([1, 9]))
    seen = []
    for _ in range(3):
        graph.replay()
        seen += slots.tolist()
    assert len(set(seen[:4])) == 4 and seen[4:] == [-1, -1] and allocator.available_pages == 0


def test_a_last_slot_that_the_output_cannot_hold():
    before, after, last_loc, pages = np.array([[1], [2], [2**33], [5]])
    with pytest.raises(ValueError, match="last_loc holds"):
        alloc_extend(before, after, last_loc, pages, np.zeros(1, np.int32), 16)
    with pytest.raises(ValueError, match="last_loc holds"):
        alloc_decode(after, last_loc, pages, np.zeros(1, np.int32), 16)


def test_a_shared_page_is_free_when_its_last_owner_frees_it():
    pool = tw.ops.PagedKVAllocator(10, 4)
    slots = pool.alloc_extend(np.array([0]), np.array([10]), np.array([-1]))
    for _ in range(2):
        pool.share(slots[:5])
    pool.share([-1, 0, 39])  # no page, a reserved one and a free one
    counts = []
    for _ in range(4):
        pool.free(slots)
        counts.append(pool.available_pages)
    assert counts == [7, 7, 9, 9]
    assert len(set(pool.alloc_extend(np.array([0]), np.array([36]), np.array([-1])))) == 36
