"""What a back end provides, and the launch record that launches, ops and workloads share."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from tilewright.buffers import Buffer
from tilewright.errors import Error, LaunchError
from tilewright.ir import Function
from tilewright.notes import Note
from tilewright.targets import Target

if TYPE_CHECKING:
    from tilewright.backends.dispatch import Dispatch, TaskGroup

Grid = tuple[int, int, int]
Argument = Buffer | int | float | bool
Options = Mapping[str, Any]  # launch and compile options; a back end ignores those that it doesn't know
# While this is set, a back end may leave its slowest step to `Executable.build`, as the kernel may never run.
is_deferring = ContextVar("tilewright_is_deferring", default=False)


@dataclass(frozen=True)
class NativeEntry:
    """A launch with no Python in it: `int run(void *context, const int64_t *slots, const int32_t grid[3])`.

    There is one slot per parameter: an address, an integer, or the bits of a double. `run` returns 0,
    or a code for `Executable.failure`. It is called without the GIL, and never with an empty grid.
    """

    run: int
    context: int


class Executable(ABC):
    """One compiled variant of a kernel."""

    function: Function  # the IR after the target's passes; its parameters are those that it was given
    source: str  # the generated code
    runs_on: str  # "hardware", "simulator" (the emitted code) or "interpreter" (the IR)
    memory: Any = None  # a MemoryReport, on targets with on-chip memory to plan
    notes: Sequence[Note] = ()  # what runs slowly and why, and which hints had no effect
    cycles: int | None = None  # of one program, on targets that model them

    @abstractmethod
    def launch(self, grid: Grid, arguments: Sequence[Argument]) -> None:
        """Runs a grid that is not empty, on one checked argument per parameter of `function`."""

    @abstractmethod
    def files(self) -> dict[str, str]:
        """What `tilewright emit` writes, by file name."""

    def build(self) -> Any:
        """Does what `is_deferring` left undone."""
        return None

    def native_entry(self, device: str) -> NativeEntry | None:
        """A faster way to launch on this device, valid while this object lives."""
        return None

    def failure(self, code: int) -> Error:
        """The error that a native entry's return code stands for."""
        return LaunchError(f"launching {self.function.name} failed with code {code}")


@dataclass(frozen=True)
class Availability:
    """A row of `tilewright targets`."""

    runs_on: str  # on this machine: "hardware", "simulator", "interpreter" or "source only"
    detail: str  # what was found, and how far the back end has been verified
    missing: str = ""  # what to install to get further


class Backend(ABC):
    def __init__(self, target: Target) -> None:
        self.target = target

    @abstractmethod
    def compile(self, function: Function, options: Options) -> Executable:
        """Takes simplified IR. Needs no device: what only a launch needs is looked for at the launch."""

    @abstractmethod
    def availability(self) -> Availability: ...

    def compute_units(self, device: str) -> int:
        """How many programs run at once on this device: its threads or multiprocessors."""
        return 1

    def set_up(self) -> str:
        """Fetches what `tilewright setup` is for, and says what it did."""
        return f"{self.target.name} has nothing to fetch."

    def dispatch_files(self, dispatch: Dispatch) -> dict[str, str]:
        """The code that deals a workload's tasks to cores, by file name."""
        return {}

    def run_together(self, group: TaskGroup) -> bool:
        """Runs a group of launches as one; or returns False, and they are made one at a time."""
        return False


@dataclass(frozen=True)
class LaunchRecord:
    """An executable bound to a grid and to checked arguments."""

    executable: Executable
    grid: Grid
    arguments: tuple[Argument, ...]

    def run(self) -> None:
        if 0 not in self.grid:
            self.executable.launch(self.grid, self.arguments)
