"""The errors of workloads. Wrong bindings raise `BindingError`."""

from tilewright.errors import CompileError, Error


class WorkloadError(CompileError, ValueError):
    """A workload or its schedule is ill-formed."""


class ConflictError(WorkloadError):
    """Two iterations of one parallel loop touch the same memory, and at least one writes it."""


class TaskError(Error):
    """A host task raised; its exception is the `__cause__`."""
