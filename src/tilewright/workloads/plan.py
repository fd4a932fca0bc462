"""Cuts a workload into batches of tasks, and finds what each must wait for.

A parallel loop is distributed over its body: each call in it becomes one batch, however long the loop.
A loop that runs in order gives batches for each iteration, unless its body is a single call.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from tilewright.backends import get_backend
from tilewright.backends.base import Executable, Options
from tilewright.errors import SourceLine, located
from tilewright.workloads.batches import Batch
from tilewright.workloads.binding import Bound, bind
from tilewright.workloads.conflicts import runs_in_parallel
from tilewright.workloads.dependencies import infer_edges, pruned
from tilewright.workloads.expressions import Source
from tilewright.workloads.fusion.choice import machine_for
from tilewright.workloads.fusion.graph import Fuser
from tilewright.workloads.limits import MOST_UNROLLED, check_count
from tilewright.workloads.nodes import Group, Loop, Node
from tilewright.workloads.placement import Placement
from tilewright.workloads.schedule import Schedule
from tilewright.workloads.scratches import moved, own_memory
from tilewright.workloads.series import Selection, Series, flatten, select, selected_shape, settled
from tilewright.workloads.sharing import share_memory
from tilewright.workloads.sites import Nest, Site, find_sites, sites_in

_WIDEST_JOIN = 8  # more edges than this meet in an empty batch, so that m parts before n cost m + n


class BatchPlan:
    """The batches, in the order in which they are issued, for one binding of sizes and tensors."""

    def __init__(
        self,
        root: Node,
        read: Callable[[Source], Any],
        schedule: Schedule,
        target: str,
        device: str,
        options: Options,
        fuse: bool,
    ) -> None:
        self.target, self.device, self.options = target, device, options
        self.backend = get_backend(target)
        self.placement = Placement(schedule, self.backend.compute_units(device))
        self.window = schedule.window
        tree = find_sites(root, read)
        self.bound: dict[Site, Bound] = {}
        for site in tree.sites:
            with located(site.call.loc):
                self.bound[site] = moved(bind(site, target, options), own_memory)
        self._keys = {site: self.placement.keys(site) for site in tree.sites}
        loops = [nest for nest in tree.nests() if isinstance(nest.node, Loop) and not _is_ordered(nest)]
        self._parallel = {nest for nest in loops if runs_in_parallel(nest, self.bound)}

        self._check_batch_count(tree)

        self.batches: list[Batch] = []
        everything = {
            s: (None,) * len(s.shape) if s.regular else np.arange(s.count) for s in tree.sites if s.count
        }
        self._cut(tree, everything, (), False)
        self.task_count = sum(batch.count for batch in self.batches)
        self.machine = machine_for(self.backend, device) if fuse else None
        if self.machine:
            fuser = Fuser(self.batches, self.machine, self.upload, self._are_placed_alike)
            self.batches = fuser.run(target)
        self.scratch_count, self.scratch_bytes = share_memory(self.batches)
        inferred = infer_edges([batch.footprints for batch in self.batches])
        edges = [found.union(batch.after) for batch, found in zip(self.batches, inferred)]
        for batch, after in zip(self.batches, pruned(edges)):
            batch.after = after

    @property
    def executables(self) -> list[Executable]:
        """Also those of calls that have no task now."""
        idle = [bound for site, bound in self.bound.items() if not site.count]
        found = (bound.executable for bound in (*(batch.bound for batch in self.batches), *idle))
        return [executable for executable in dict.fromkeys(found) if executable]

    def upload(self, table: Any) -> Any:
        """A NumPy array, where the kernels can read it."""
        if ":" not in self.device:
            return table
        import torch

        return torch.from_numpy(np.array(table)).to(self.device)

    def _are_placed_alike(self, first: Batch, second: Batch) -> bool:
        placement, is_gpu = self.placement, self.backend.target.device == "cuda"
        pairs = [(first.worker_key, second.worker_key)] * (not is_gpu)
        pairs += [(first.stream_key, second.stream_key)] * (not is_gpu or bool(placement.schedule.stream_key))
        if first.shape != second.shape and (
            self.window or any(isinstance(settled(key), Series) for pair in pairs for key in pair)
        ):
            return False  # each loop would become one task
        return all(settled(settled(ours) - settled(theirs)) == 0 for ours, theirs in pairs)

    def _check_batch_count(self, tree: Nest) -> None:
        """Counts, without making them, the batches that `_cut` would."""
        total = 0

        def visit(part: Nest | Site, unrolled: tuple[Nest, ...], distributed: bool) -> None:
            nonlocal total
            if isinstance(part, Site):
                total += _distinct_iterations(part, [nest.depth for nest in unrolled])
                if total > MOST_UNROLLED:
                    check_count(total, MOST_UNROLLED, *_why_unrolled(part, unrolled))
                return
            if isinstance(part.node, Loop) and part not in self._parallel:
                if distributed or not _is_one_call(part, [site for site in part.sites if site.count]):
                    unrolled = (*unrolled, part)
            for inner in part.parts:
                visit(inner, unrolled, distributed or part in self._parallel)

        visit(tree, (), False)

    def _cut(
        self, part: Nest | Site, chosen: Mapping[Site, Selection], after: tuple[int, ...], distributed: bool
    ) -> tuple[int, ...]:
        """Adds the batches of the chosen tasks, and returns those that mark their end."""
        if isinstance(part, Site):
            return self._add(part, chosen[part], after, False) if part in chosen else after
        distributed |= part in self._parallel
        rounds = [chosen]
        if isinstance(part.node, Loop) and part not in self._parallel:
            sites = [site for site in part.sites if site in chosen]
            if _is_one_call(part, sites) and not distributed:
                return self._add(sites[0], chosen[sites[0]], after, True)
            rounds = _iterations(sites, chosen, part.depth)
        ends: dict[int, None] = {}
        for current in rounds:
            for inner in part.parts:
                if _is_ordered(part) and not isinstance(part.node, Loop):
                    after = self._joined(self._cut(inner, current, after, distributed))
                elif any(site in current for site in sites_in(inner)):
                    ends.update(dict.fromkeys(self._cut(inner, current, after, distributed)))
            if _is_ordered(part):
                after, ends = self._joined(tuple(ends)) or after, {}
        return tuple(ends) or after

    def _add(self, site: Site, selection: Selection, after: tuple[int, ...], serial: bool) -> tuple[int, ...]:
        shape, bound, (worker, stream) = (
            selected_shape(site.shape, selection),
            self.bound[site],
            self._keys[site],
        )
        if shape != site.shape:
            bound, worker, stream = (
                bound.selected(selection),
                select(worker, selection),
                select(stream, selection),
            )
        self.batches.append(Batch(site, selection, shape, bound, worker, stream, serial, after))
        return (len(self.batches) - 1,)

    def _joined(self, ends: tuple[int, ...]) -> tuple[int, ...]:
        if len(ends) <= _WIDEST_JOIN:
            return ends
        self.batches.append(Batch.join(self.batches[ends[0]].site, ends))
        return (len(self.batches) - 1,)

    def runs_alone(self) -> list[bool]:
        """For each batch, whether all earlier ones come before it and all later ones after."""
        count = len(self.batches)
        first_successor = [count] * count
        for k in reversed(range(count)):
            for earlier in self.batches[k].after:
                first_successor[earlier] = k
        reach = np.maximum.accumulate([0, *first_successor])[:-1]
        latest = [max(batch.after, default=-1) for batch in self.batches]
        back = np.minimum.accumulate([*latest, count][::-1])[::-1][1:]
        return ((reach <= np.arange(count)) & (back >= np.arange(count))).tolist()


def _is_ordered(nest: Nest) -> bool:
    return isinstance(nest.node, Group | Loop) and nest.node.ordered


def _is_one_call(loop: Nest, sites: list[Site]) -> bool:
    return len(sites) == 1 and len(sites[0].loops) == loop.depth + 1


def _distinct_iterations(site: Site, depths: list[int]) -> int:
    """In how many iterations of the loops at these depths a call has a task."""
    if not site.count or site.regular or not depths:
        return site.count and math.prod(site.shape[depth] for depth in depths)
    numbers = np.zeros(site.count, np.int64)
    for depth in depths:
        counters = flatten(site.counter(depth), site.shape)
        numbers = np.unique(numbers * (counters.max() + 1) + counters, return_inverse=True)[1]
    return int(numbers.max()) + 1


def _why_unrolled(site: Site, unrolled: tuple[Nest, ...]) -> tuple[str, SourceLine]:
    what = "an ordered loop that has several calls, or is in a parallel one, is unrolled into a batch for each call"
    for nest in unrolled:
        if not _is_ordered(nest):
            what = f"this parallel loop's iterations may conflict, so it runs in order; {what}"
            return what, site.loops[nest.depth].loc
    return what, site.loops[unrolled[0].depth].loc if unrolled else site.call.loc


def _iterations(
    sites: list[Site], chosen: Mapping[Site, Selection], depth: int
) -> list[Mapping[Site, Selection]]:
    """Splits the chosen tasks by the iteration of the loop at `depth`."""
    rounds: dict[int, dict[Site, Selection]] = {}
    for site in sites:
        selection = chosen[site]
        if site.regular:
            for k in range(site.shape[depth]):
                rounds.setdefault(k, {})[site] = (*selection[:depth], k, *selection[depth + 1 :])
            continue
        counters = flatten(select(site.counter(depth), selection), selection.shape)
        order = np.argsort(counters, kind="stable")
        values, starts = np.unique(counters[order], return_index=True)
        for k, tasks in zip(values.tolist(), np.split(selection[order], starts[1:])):
            rounds.setdefault(k, {})[site] = tasks
    return [rounds[k] for k in sorted(rounds)]
