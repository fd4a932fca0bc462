"""Runs a random workload under schedules, and compares all of its memory with the model's."""

import random

import numpy as np

import tilewright as tw
from tests.workloads.kernels import SCHEDULES, first_loop
from tilewright import DispatchPolicy


def random_schedule(rng):
    """Its description, and the function that applies it. Most have more workers than the machine has cores."""
    workers, key = (
        rng.choice([2, 3, 4, 7]),
        rng.choice(["lambda t: t.id // 3 - 4", "lambda t: t.kernel", "first_loop"]),
    )
    policy = rng.choice([*["work_steal("] * 3, "round_robin(", f"affinity({key}, ", f"hash({key}, "])
    text = f"lambda w: w.dispatch(DispatchPolicy.{policy}{workers}))"
    text += rng.choice(["", "", "", ".streams(2)", f".streams(3).stream_by({key})"])
    text += rng.choice(["", f".task_graph({rng.choice([1, 2, 2, 3, 4, 9])})"])
    return text, eval(text, {"DispatchPolicy": DispatchPolicy, "first_loop": first_loop})


def schedules_for(seed):
    """Each kind of schedule, and some random blends of them, by name."""
    rng = random.Random(seed)
    return SCHEDULES | dict(random_schedule(rng) for _ in range(3))


def difference(case, schedules, target="cpu", runs=1, execute=tw.Program.execute, **options):
    """What went wrong, or None. `options` go to `compile`. Each binding runs `runs` times, since a race is chance."""
    initial, models = case.initial(), [case.modelled(binding) for binding in case.bindings]
    on_gpu = target == "cuda"
    if on_gpu:
        import torch

        initial = torch.from_numpy(initial).cuda()
    for name, schedule in schedules.items():
        program = None
        for binding, model in zip(case.bindings, models):
            memory, where = initial + 0, f"under {name}, with {binding}:\n{case.source()}"
            try:
                if program is None:
                    program = schedule(case.workload(memory, binding)).compile(target, **options)
                else:
                    case.rebind(program, memory, binding)
                for _ in range(runs):
                    memory[:] = initial
                    execute(program)
                    wrong = np.flatnonzero((memory.cpu().numpy() if on_gpu else memory) != model.memory)
                    if len(wrong):
                        return f"{len(wrong)} elements differ, from {wrong[0]} on, {where}"
                if program.stats.task_count != model.task_count:
                    return f"{program.stats.task_count} tasks instead of {model.task_count}, {where}"
            except tw.Error as error:
                if not (isinstance(error, tw.ConflictError) and case.may_conflict):
                    return f"{error!r} {where}"
    return None
