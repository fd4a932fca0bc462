"""Whatever an analysis claims of a random kernel must be true of the addresses that the kernel reaches."""

import collections
import itertools
import random
import tracemalloc

import numpy as np
import pytest

from tests.onchip.cases import kernel_of
from tilewright.analysis.dependence import Dependence
from tilewright.analysis.facts import Facts, Launch
from tilewright.backends.interpreter.program import Program

SIGNATURE, GRID = {"x": "*i8", "n": "i32", "s": "i32"}, (3, 1, 1)
STRIDES = [0, 1, 1, 2, -1, 4, 8, 16, 32, 100, -128, "s", "n", "2 * s"]
MASKS = ["j < n", "i < 2", "j >= n", "k * 4 + j < n", "j < 2", "i + j < 4", "i >= 1", "j + k < 3", "j != 1"]


def random_kernel(chance, folder):
    def address():
        terms = [f"{name} * {chance.choice(STRIDES)}" for name in ("i", "j", "k", "p")]
        return " + ".join(terms + [f"(j + k) {chance.choice(['%', '//'])} 3"] * (chance.random() < 0.1))

    first, mask = address(), chance.choice(MASKS)
    second = chance.choice([first, first, f"{first} + {chance.choice([1, 4, 8, 'n', 's'])}", address()])
    lines = [
        "i, j, p = tl.arange(0, 4)[:, None], tl.arange(0, 4)[None, :], tl.program_id(0)",
        "moved = 0",
        f"for k in range({chance.choice(['3', 'n', '4, 0, -2', '1, n, 2'])}):",
        f"    tl.store(x + {first} + moved, 1, {mask})",
        f"    tl.store(x + {second} + moved, 2, {chance.choice([mask, mask, chance.choice(MASKS)])})",
        f"    moved += {chance.choice([0, 0, 4, 's', 'k'])}",
    ]
    return kernel_of("x, n, s", lines, folder).lower(SIGNATURE)


class Watcher(Program):
    """Records who reaches each address as (program, iteration, i, j), and checks every integer's range."""

    def __init__(self, program, facts, reached):
        super().__init__(None, (program, 0, 0), GRID)
        self.facts, self.reached, self.iterations = facts, reached, collections.Counter()

    def _store(self, op, pointers, value, mask=True):
        for i, j in np.argwhere(np.broadcast_to(mask, (4, 4))):
            self.reached[op][int(pointers[i, j])].append((self.program_id[0], self.iterations[op], i, j))
        self.iterations[op] += 1
        for each, lanes in self.values.items():
            if each.dtype.kind == "int":
                low, high = self.facts.ranges[each]
                assert low <= np.min(lanes) and np.max(lanes) <= high
                assert not np.any(np.asarray(lanes, np.int64) % self.facts.ranges.multiple(each))


@pytest.mark.parametrize("seeds", [range(150), pytest.param(range(150, 6000), marks=pytest.mark.sweep)])
def test_no_proof_is_false(seeds, tmp_path_factory):
    proved = collections.Counter()
    for seed in seeds:
        chance = random.Random(seed)
        function = random_kernel(chance, tmp_path_factory.mktemp("proofs"))
        numbers = {
            "x": 1 << 20,
            "n": chance.choice([0, 2, 3, 6]),
            "s": chance.choice([0, 3, 4, 16, -64, 1000]),
        }
        for facts in (Facts(function), Facts(function, Launch(GRID, numbers))):
            reached = collections.defaultdict(lambda: collections.defaultdict(list))
            for program in range(GRID[0]):
                values = [p.dtype.numpy.type(numbers[p.name]) for p in function.params]
                Watcher(program, facts, reached).run(function.body, values)
            (a, b), dependence = facts.footprint.accesses, Dependence(facts)
            (loop,) = facts.order.loops(a)
            everyone = [
                pair for at in reached[a] for pair in itertools.product(reached[a][at], reached[b][at])
            ]
            meetings = [(x, y) for x, y in everyone if x[0] == y[0]]
            claims = {
                "apart": (dependence.apart(a, b), [1 for x, y in meetings if x[1] == y[1]]),
                "ever": (dependence.apart(a, b, [loop]), meetings),
                "later": (dependence.apart_later(a, b, loop), [1 for x, y in meetings if x[1] < y[1]]),
                "rows": (dependence.lanes_apart(a, b, 0, [loop]), [1 for x, y in meetings if x[2] != y[2]]),
                "columns": (
                    dependence.lanes_apart(a, b, 1),
                    [1 for x, y in meetings if x[1] == y[1] and x[3] != y[3]],
                ),
                "programs": (dependence.programs_apart(a, b, 0), [1 for x, y in everyone if x[0] != y[0]]),
            }
            for name, (claimed, counterexamples) in claims.items():
                assert not (claimed and counterexamples), f"{name}, with seed {seed}"
                proved[name] += claimed
    assert all(proved[name] > len(seeds) // 30 for name in claims), proved


@pytest.mark.parametrize("mask", ["i <= -2**31", "i >= 2**31 - 1"])
def test_a_mask_that_keeps_no_lane_costs_nothing(mask, tmp_path):
    lines = ["i = tl.arange(0, 64)", f"tl.store(x + i, 1, {mask})", "tl.store(x + n + i, 2)"]
    facts = Facts(kernel_of("x, n, s", lines, tmp_path).lower(SIGNATURE))
    tracemalloc.start()
    Dependence(facts).apart(*facts.footprint.accesses)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1 << 24
