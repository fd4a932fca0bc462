"""Workloads: loops of tasks whose order is inferred from the memory that they touch."""

from tilewright.workloads.axes import Dense, DenseDyn, Ragged, Sparse
from tilewright.workloads.definition import (
    Workload,
    combine,
    cond,
    for_each,
    parallel_for,
    select,
    sequential,
    task,
    workload,
)
from tilewright.workloads.errors import ConflictError, TaskError, WorkloadError
from tilewright.workloads.expressions import Symbol
from tilewright.workloads.loops import P
from tilewright.workloads.program import Program
from tilewright.workloads.schedule import DispatchPolicy, TaskWindow, WindowMode
from tilewright.workloads.sites import Task
from tilewright.workloads.tensors import Tensor
from tilewright.workloads.tracing import host_task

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
    "select",
    "sequential",
    "task",
    "workload",
]
