"""Results equal program order, and conflicts are found."""

import itertools
import random

import numpy as np
import pytest
import torch

import tilewright as tw
from tests.workloads.kernels import SCHEDULES, fill, integers, mix, mix_range
from tilewright import ConflictError, P, Tensor, tl, workload
from tilewright.footprints import Footprint, overlap
from tilewright.workloads.overlap import overlapping_pairs


@pytest.mark.parametrize("seed", range(3))
def test_a_parallel_loop_is_refused_exactly_when_iterations_conflict(seed):
    rng, cells, verdicts = random.Random(seed), np.arange(48 * 48).reshape(48, 48), set()
    for _ in range(60):
        numbers = [[rng.choice([0, 0, 1, 2, 4, 4, 8]) for _ in range(6)] for _ in "xy"]
        extents, modulus = (rng.randint(1, 3), rng.randint(1, 3)), rng.choice([0, 2, 5])

        def view(array, k, i, j, numbers=numbers, modulus=modulus):
            a, b, c, d, e, f = numbers[k]
            row, col = a * (i % modulus if modulus else i) + b * j + c, d * i + e * j + f
            return array[row : row + 4, col : col + 4]

        @workload
        def loops(x, extents=extents, view=view):
            for i, j in P(*extents):
                mix(view(x, 0, i, j), view(x, 1, i, j))

        tasks = [[set(view(cells, k, *at).flat) for k in (0, 1)] for at in np.ndindex(extents)]
        conflicts = any(a[1] & (b[0] | b[1]) for a, b in itertools.permutations(tasks, 2))
        verdicts.add(conflicts)
        padded = Tensor(np.zeros((48, 48), np.int32))
        if conflicts:
            with pytest.raises(ConflictError):
                loops(padded).compile("cpu_sim")
        else:
            assert not any(group.serial for group in loops(padded).compile("cpu_sim").dispatch.groups)
    assert verdicts == {True, False}


def test_footprints_overlap_exactly_when_their_bytes_do():
    rng, footprints, cells = random.Random(0), [], []
    for _ in range(120):
        terms = [(rng.choice([-64, -3, 1, 2, 8, 24, 64]), 0, rng.randrange(4)) for _ in range(3)]
        start = rng.randrange(500, 700)
        footprints.append(Footprint.of(start, terms))
        cells.append(
            {
                start + sum(at)
                for at in itertools.product(*([s * k for k in range(n + 1)] for s, _, n in terms))
            }
        )
    meeting = {(j, k) for j, k in itertools.combinations(range(120), 2) if cells[j] & cells[k]}
    assert {
        pair for pair in itertools.combinations(range(120), 2) if overlap(*(footprints[k] for k in pair))
    } == meeting
    assert {tuple(sorted(pair)) for pair in overlapping_pairs(footprints, [True] * 120)} == meeting


def test_column_blocks_do_not_conflict(device):
    x = torch.zeros(4, 400, dtype=torch.int32, device=device)

    @workload
    def blocks(x):
        for i in P(50):
            fill(x[:, i * 4 : i * 4 + 4], i)
        for i in range(50, 100):
            fill(x[:, i * 4 : i * 4 + 4], i)

    program = blocks(Tensor(x)).compile()
    assert [(group.serial, group.after) for group in program.dispatch.groups] == [(False, ())] * 51
    program.execute()
    assert x[3].tolist() == [k // 4 for k in range(400)]


def test_each_kind_of_dependency_is_found_through_other_views():
    x = np.zeros(128, np.float32)

    @workload
    def tasks():
        tw.host_task(print, reads=x[0:64])
        tw.host_task(print, writes=x.view(np.uint8)[128:384])  # write after read
        tw.host_task(print, reads=x.reshape(16, 8)[11])  # read after write
        tw.host_task(print, writes=x[40::-40])  # write after write
        tw.host_task(print, writes=x[96:], reads=x[1:32])

    assert [group.after for group in tasks().compile("cpu_sim").dispatch.groups] == [(), (0,), (1,), (1,), ()]


def test_a_conflict_names_both_iterations():
    @workload
    def shifted(x):
        for b in P(1_000_000):
            mix[b](x[b + 7], x[b])

    x = Tensor(np.empty((1_000_007, 4, 4), np.int32))
    with pytest.raises(
        ConflictError, match=r"mix\[0\] \(b=0\) reads 'x', and .*mix\[7\] \(b=7\) writes 'y'"
    ) as caught:
        shifted(x).compile("cpu_sim")
    assert "mix[b](x[b + 7], x[b])" in caught.value.text


@tw.jit
def bump(x_ptr, at):
    tl.store(x_ptr + at, tl.load(x_ptr + at) * 2 + 1)


@pytest.mark.parametrize("independent", [False, True])
def test_an_unprovable_conflict_is_ordered_unless_vouched_for(device, independent):
    x = torch.zeros(40, dtype=torch.int32, device=device)

    @workload
    def bumps(index):
        for i in P(40, independent=independent):
            bump[(1,)](x, index(i))

    program = bumps(lambda i: i).compile()
    assert program.dispatch.groups[0].serial != independent
    program.execute()
    assert x.eq(1).all()
    with pytest.raises(ConflictError):
        bumps(lambda i: 5).compile()


def test_structure_orders_tasks_that_share_no_memory():
    x = Tensor(np.zeros((40, 4, 4), np.int32))
    first, second = fill.task(x[0]), fill.task(x[1])

    def edges(w):
        return [group.after for group in w.compile("cpu_sim").dispatch.groups]

    assert edges(tw.combine(first, second)) == [(), ()]
    assert edges(tw.sequential(first, second)) == [(), (0,)]
    assert edges(tw.for_each(2, lambda t: tw.parallel_for(3, lambda b: fill.task(x[3 * t + b])))) == [
        (),
        (0,),
    ]
    many = [tw.combine(*(fill.task(x[k]) for k in range(start, start + 20))) for start in (0, 20)]
    assert edges(tw.sequential(*many))[20:41] == [tuple(range(20)), *[(20,)] * 20]


def test_an_address_made_from_an_integer_may_touch_anything():
    @tw.jit
    def poke(address: tl.int64):
        tl.store(address.to(tl.pointer_type(tl.int32)), 1)

    x = np.zeros((4, 4), np.int32)
    tasks = workload(lambda: [fill(x), poke[(1,)](x.ctypes.data), fill(x.copy())])()
    assert [group.after for group in tasks.compile("cpu_sim").dispatch.groups] == [(), (0,), (1,)]


@pytest.mark.parametrize("extra", [0, 1])
def test_rows_of_different_lengths_are_compared_one_by_one(extra):
    rows, x = tw.Ragged(40, [k % 5 for k in range(40)]), Tensor(np.zeros((90, 30, 2), np.int32))

    @workload
    def tasks():
        for b, h in P(40, 30):
            start = rows.offset(b)
            tw.host_task(print, writes=x[start : start + rows.length(b) + extra * (b == 7), h], name="row")

    if extra:
        with pytest.raises(ConflictError, match=r"row \(b=7, h=0\) writes .* row \(b=8, h=0\) writes"):
            tasks().compile("cpu_sim")
    else:
        assert [group.count for group in tasks().compile("cpu_sim").dispatch.groups] == [1200]


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_grids_that_are_spread_over_threads_keep_their_order(schedule):
    n, initial = 30_000, integers(6, 30_000)
    rows = tw.Ragged(3, [n, 5, n // 3])

    def body(x, seq, parallel, length):
        for t in seq(5):
            mix_range[(tw.cdiv(n, 256),)](x[t % 2], x[1 - t % 2], n, t + 2, BLOCK=256)
        for t in seq(2):
            for b in parallel(3):
                mix_range[(tw.cdiv(length(b), 256),)](x[t], x[2 + b], length(b), b + 2, BLOCK=256)
            mix_range[(tw.cdiv(n, 256),)](x[2], x[0], n, 7, BLOCK=256)
            mix_range[(tw.cdiv(n, 256),)](x[4], x[5], n, 7, BLOCK=256)

    expected, memory = initial.clone(), initial.clone()
    body(expected, range, range, rows.length)
    program = SCHEDULES[schedule](workload(body)(Tensor(memory), P.seq, P, rows.length)).compile("cpu")
    for _ in range(50):
        memory.copy_(initial)
        program.execute()
        assert torch.equal(memory, expected)
