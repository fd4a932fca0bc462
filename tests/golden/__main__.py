"""`python -m tests.golden FOLDER` writes the code of many kernels on every target, to compare two checkouts."""

import sys
from pathlib import Path

import tilewright as tw
from tests.backends.gpu.cases import CASES
from tests.golden import KINDS, generated
from tests.golden.kernels import KERNELS

folder = Path(sys.argv[1])
folder.mkdir(parents=True, exist_ok=True)
functions = {name: kernel.lower(*arguments) for name, (kernel, *arguments) in KERNELS.items()}
with tw.target("cpu_sim"):
    functions |= {name: c.kernel.bind(c.grid, *c.arguments).executable.function for name, c in CASES.items()}
for name, function in functions.items():
    for target in KINDS:
        (folder / f"{name}.{target}.txt").write_text(generated(function, target))
