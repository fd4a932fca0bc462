"""A kernel with its launch. As text it is a Python file that can be edited and replayed."""

import ast
import hashlib
import linecache
import pprint
import re
from dataclasses import asdict, dataclass, field, replace

import ml_dtypes
import numpy as np

SIGNED, UNSIGNED = ["int8", "int16", "int32", "int64"], ["uint8", "uint16", "uint32", "uint64"]
FLOATS, FLOAT8 = ["float16", "bfloat16", "float32", "float64"], ["float8e4nv", "float8e5"]
LARGEST_WHOLE = 8  # in an array that is filled with whole numbers

_NUMPY_TYPES = {
    "int1": np.bool_,
    "bfloat16": ml_dtypes.bfloat16,
    "float8e4nv": ml_dtypes.float8_e4m3fn,
    "float8e5": ml_dtypes.float8_e5m2,
}
_EDGES = [0.0, -0.0, 1.0, -1.0, 0.5, 2.5, -1.5, 255.0, 448.0, 65504.0, 2.0**31, 1e10, -1e10, 3e38]
_EDGES += [1e-3, 1e-6, 1e-20, np.inf, -np.inf, np.nan]


def load(source):
    path = f"fuzzed-{hashlib.sha256(source.encode()).hexdigest()[:12]}.py"
    linecache.cache[path] = (len(source), None, source.splitlines(keepends=True), path)
    namespace = {"__name__": "fuzzed"}
    exec(compile(source, path, "exec"), namespace)
    return namespace["fuzzed"]


@dataclass(frozen=True)
class Array:
    """One allocation, which is exactly as long as the lanes that are not masked need."""

    views: dict  # the element that each argument points at
    dtype: str
    size: int
    fill: str = "any"  # or "whole", "permutation" or "indices"
    seed: int = 0
    tolerance: float = 0  # only for the results of functions that are not correctly rounded

    @property
    def name(self):
        return next(iter(self.views))

    def contents(self):
        rng, size = np.random.default_rng(self.seed), self.size
        dtype = np.dtype(_NUMPY_TYPES.get(self.dtype, self.dtype))
        if self.fill == "permutation":
            values = rng.permutation(size)
        elif self.fill == "indices":
            values = rng.integers(0, size + 3, size)
        elif self.dtype == "int1":
            values = rng.random(size) < 0.5
        elif self.fill == "whole":
            values = rng.integers(-LARGEST_WHOLE // 2, LARGEST_WHOLE + 1, size)
        elif self.dtype in FLOATS + FLOAT8:
            values = rng.standard_normal(size) * 4
            rare = np.flatnonzero(rng.random(size) < 0.04)
            values[rare] = rng.choice(_EDGES, len(rare))
        else:
            values, limits = rng.integers(-20, 40, size).astype(dtype), np.iinfo(dtype)
            rare = np.flatnonzero(rng.random(size) < 0.2)
            values[rare] = rng.integers(limits.min, limits.max, len(rare), dtype)
            values[rare[::3]] = rng.choice(np.array([limits.min, limits.max, 0], dtype), len(rare[::3]))
        with np.errstate(all="ignore"):
            return values.astype(dtype)


@dataclass(frozen=True)
class Program:
    body: str
    grid: tuple
    arrays: tuple
    scalars: dict
    declared: dict = field(default_factory=dict)  # for a scalar, "int64" or "unspecialized"
    options: dict = field(default_factory=dict)
    forms: frozenset = frozenset()  # the generator's choices

    @property
    def parameters(self):
        return [*(name for array in self.arrays for name in array.views), *self.scalars]

    @property
    def signature(self):
        types = {name: f"*{array.dtype}" for array in self.arrays for name in array.views}
        for name, value in self.scalars.items():
            is_wide = self.declared.get(name) == "int64" or not -(2**31) <= value < 2**31
            types[name] = "fp32" if isinstance(value, float) else "i64" if is_wide else "i32"
        return types

    def source(self, library="tilewright"):
        parameters = [name + ": tl.int64" * (self.declared.get(name) == "int64") for name in self.parameters]
        general = [name for name, kind in self.declared.items() if kind == "unspecialized"]
        return (
            f"import {library}\nimport {library}.language as tl\n"
            f"from {library}.language.extra import libdevice\n\n\n"
            f"@{library}.jit{f'(do_not_specialize={general})' * bool(general)}\n"
            f"def fuzzed({', '.join(parameters)}):\n    " + self.body.replace("\n", "\n    ") + "\n"
        )

    def with_body(self, body):
        """Keeps only the arguments that this body uses."""
        used = set(re.findall(r"\w+", body))
        arrays = [replace(a, views={k: v for k, v in a.views.items() if k in used}) for a in self.arrays]
        return replace(
            self,
            body=ast.unparse(ast.parse(body)),
            arrays=tuple(array for array in arrays if array.views),
            scalars={name: value for name, value in self.scalars.items() if name in used},
            declared={name: kind for name, kind in self.declared.items() if name in used},
        )

    def text(self):
        launch = {k: v for k, v in asdict(self).items() if k not in ("body", "forms")}
        return f"{self.source()}\n\nLAUNCH = {pprint.pformat(launch, width=120, sort_dicts=False)}\n"

    @staticmethod
    def from_text(text):
        *_, function, assignment = ast.parse(text).body
        launch = ast.literal_eval(assignment.value)
        launch["arrays"] = tuple(Array(**array) for array in launch["arrays"])
        return Program("\n".join(map(ast.unparse, function.body)), **launch)
