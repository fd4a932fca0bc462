"""A model's files: finding them by hub name or folder, and reading tensors from them."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from tilewright.serving.config import ModelConfig
from tilewright.serving.errors import ModelError

_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_SMALL_FILES = ["*config.json", _INDEX, "tokenizer.json", "special_tokens_map.json", "chat_template.jinja"]
_NARROW = {"BF16": torch.bfloat16, "F16": torch.float16}
_PIECE = 4 << 20  # elements read through one mapping of a file, whose pages count as memory until it closes


def read_json(path: Path) -> dict[str, Any]:
    """An absent file reads as empty."""
    try:
        contents = json.loads(path.read_bytes()) if path.exists() else {}
    except (OSError, ValueError) as error:
        raise ModelError(f"cannot read {path}: {error}") from None
    if not isinstance(contents, dict):
        raise ModelError(f"{path} does not hold a JSON object")
    return contents


def _fetch(model: str, revision: str | None, files: list[str]) -> Path:
    if Path(model).is_dir():
        return Path(model)
    if Path(model).exists() or model.startswith((".", "/", "~")):
        raise ModelError(f"{model} is not a folder")
    from huggingface_hub import snapshot_download
    from tqdm import tqdm

    class Silent(tqdm):
        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(*args, **options | {"disable": True})

    try:
        bars = Silent if files is _SMALL_FILES else None
        return Path(snapshot_download(model, revision=revision, allow_patterns=files, tqdm_class=bars))
    except Exception as error:  # the hub's client passes on those of its HTTP library too
        reason = str(error).strip().partition("\n")[0] or type(error).__name__
        raise ModelError(f"'{model}' is no folder, and cannot be fetched from the hub: {reason}") from error


class Checkpoint:
    """The config is checked before any weights are downloaded, and every file before any is loaded."""

    def __init__(self, model: str | os.PathLike[str], revision: str | None = None) -> None:
        model = os.path.expanduser(model)
        self.folder = _fetch(model, revision, _SMALL_FILES)
        if not (settings := read_json(self.folder / "config.json")):
            raise ModelError(f"{model} has no config.json")
        self.config = ModelConfig.read(settings)
        self.dtype = str(settings.get("dtype") or settings.get("torch_dtype") or "float32")
        ends = (settings | read_json(self.folder / "generation_config.json")).get("eos_token_id")
        self.stop_tokens = frozenset([ends] if isinstance(ends, int) else ends or ())

        shards = {} if (self.folder / _SINGLE).exists() else read_json(self.folder / _INDEX)
        if not isinstance(weight_map := shards.get("weight_map", {}), dict):
            raise ModelError(f"the weight_map in {self.folder / _INDEX} is not a JSON object")
        files = sorted(set(map(str, weight_map.values()))) or [_SINGLE]
        if not all((self.folder / file).exists() for file in files):
            self.folder = _fetch(model, revision, files + _SMALL_FILES)
        self._homes: dict[str, Path] = {}
        kinds: set[str] = set()
        for file in files:
            with _opened(self.folder / file) as tensors:
                self._homes.update(dict.fromkeys(names := tensors.keys(), self.folder / file))
                stored = map(tensors.get_slice, names)
                kinds.update(tensor.get_dtype() for tensor in stored if len(tensor.get_shape()) > 1)
        self.matrix_dtype = (
            _NARROW.get(kinds.pop()) if len(kinds) == 1 else None
        )  # if all are of one narrow float

    def read(self, name: str, shape: tuple[int, ...], part: tuple[slice, ...], into: torch.Tensor) -> None:
        """Copies `part` of the named tensor, whose whole must have this shape."""
        if name == "model.embed_tokens.weight" and name not in self._homes and self.config.tied_embeddings:
            name = "lm_head.weight"  # either name of a tied pair may be the one that was saved
        if name not in self._homes:
            raise ModelError(f"the weights in {self.folder} lack {name}")
        rows = max(_PIECE // shape[-1], 1) if len(shape) > 1 else len(into)
        for start in range(0, len(into), rows):
            with _opened(self._homes[name]) as tensors:
                stored, first = tensors.get_slice(name), part[0].start + start
                if (found := tuple(stored.get_shape())) != shape:
                    raise ModelError(f"{name} has the shape {found}, but the config implies {shape}")
                if stored.get_dtype() not in ("F16", "BF16", "F32", "F64"):
                    raise ModelError(f"{name} has the unsupported dtype {stored.get_dtype()}")
                piece = into[start : start + rows]
                piece.copy_(stored[(slice(first, first + len(piece)), *part[1:])])


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Any]:
    from safetensors import SafetensorError, safe_open

    if not path.is_file():
        raise ModelError(f"the weights file {path} is missing; only safetensors are read")
    try:
        with safe_open(path, "pt") as tensors:
            yield tensors
    except (SafetensorError, OSError) as error:
        raise ModelError(f"the weights file {path} is cut off or damaged: {error}") from None
