"""Workloads: loops of tasks whose order is inferred from the memory that they touch."""

from tilewright.workloads.axes import Dense, DenseDyn, Ragged, Sparse
from tilewright.workloads.definition import Workload
from tilewright.workloads.errors import ConflictError, TaskError, WorkloadError
from tilewright.workloads.expressions import Symbol
from tilewright.workloads.forms import (
    combine,
    cond,
    for_each,
    parallel_for,
    select,
    sequential,
    task,
    workload,
)
from tilewright.workloads.loops import P
from tilewright.workloads.program import Program
from tilewright.workloads.recording import host_task
from tilewright.workloads.schedule import DispatchPolicy, TaskWindow, WindowMode
from tilewright.workloads.scratches import scratch
from tilewright.workloads.sites import Task
from tilewright.workloads.tensors import Tensor

__all__ = [
    "ConflictError",
    "Dense",
    "DenseDyn",
    "DispatchPolicy",
    "P",
    "Program",
    "Ragged",
    "Sparse",
    "Symbol",
    "Task",
    "TaskError",
    "TaskWindow",
    "Tensor",
    "WindowMode",
    "Workload",
    "WorkloadError",
    "combine",
    "cond",
    "for_each",
    "host_task",
    "parallel_for",
    "scratch",
    "select",
    "sequential",
    "task",
    "workload",
]
