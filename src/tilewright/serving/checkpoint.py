"""A model's files: finding them by hub name or folder, and reading tensors from them."""

from __future__ import annotations

import contextlib
import itertools
import json
import math
import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, GenerationConfig, PreTrainedConfig

from tilewright.serving.config import ModelConfig, family_of
from tilewright.serving.errors import ModelError, reading

EMBEDDINGS, HEAD = "model.embed_tokens.weight", "lm_head.weight"
_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_SMALL_FILES = [
    *("*config.json", _INDEX, "tokenizer.*", "special_tokens_map.json", "added_tokens.json", "vocab.json"),
    *("merges.txt", "tekken.json", "*.jinja"),
]
_DERIVED = "rotary_emb.inv_freq"  # older checkpoints have it, and transformers ignores it
_NARROW = {"BF16": torch.bfloat16, "F16": torch.float16}
_PIECE = 4 << 20  # elements read through one mapping of a file, whose pages count as memory until it closes


def _read_config(folder: Path) -> PreTrainedConfig:
    if (folder / "adapter_config.json").exists():  # transformers would apply it
        raise ModelError(f"{folder} has an adapter_config.json; merge the adapter into the weights first")
    if not (folder / "config.json").exists():
        raise ModelError(f"{folder} has no config.json")
    with reading(f"{folder / 'config.json'}"):
        settings = PreTrainedConfig.get_config_dict(folder)[0]
        family_of(settings.get("model_type"), settings.get("architectures"))
        if (file := settings.get("transformers_weights")) not in (None, _SINGLE, _INDEX):
            raise ModelError(f"the config's transformers_weights={file!r} is not supported")
        return AutoConfig.from_pretrained(folder, trust_remote_code=False)


def _end_tokens(folder: Path, config: PreTrainedConfig) -> frozenset[int]:
    ends = None
    if (folder / "generation_config.json").exists():
        with reading(f"{folder / 'generation_config.json'}"):
            ends = GenerationConfig.from_pretrained(folder).eos_token_id
    ends = config.eos_token_id if ends is None else ends
    listed = [] if ends is None else ends if isinstance(ends, list) else [ends]
    if not all(type(token) is int for token in listed):
        raise ModelError(f"eos_token_id must be an integer or a list of them, not {ends!r}")
    return frozenset(listed)


def _weight_files(folder: Path) -> list[str]:
    if (folder / _SINGLE).exists() or not (folder / _INDEX).exists():
        return [_SINGLE]
    with reading(f"the weight_map in {folder / _INDEX}"):
        return sorted(set(map(str, json.loads((folder / _INDEX).read_bytes())["weight_map"].values())))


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
        settings = _read_config(self.folder)
        self.config, self.stop_tokens = ModelConfig.read(settings), _end_tokens(self.folder, settings)
        files = _weight_files(self.folder)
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
        self.dtype = settings.dtype or self.matrix_dtype or torch.float32
        self._unread = {name for name in self._homes if not name.endswith(_DERIVED)}
        if self.config.tied_embeddings and {EMBEDDINGS, HEAD} <= self._unread:
            if self._are_equal(EMBEDDINGS, HEAD):
                self._unread.remove(HEAD)
            else:
                self.config = replace(self.config, tied_embeddings=False)

    def _are_equal(self, *names: str) -> bool:
        for start in itertools.count(0, rows := max(_PIECE // self.config.hidden_size, 1)):
            with _opened(self._homes[names[0]]) as ours, _opened(self._homes[names[1]]) as theirs:
                first, second = ours.get_slice(names[0]), theirs.get_slice(names[1])
                if first.get_shape() != second.get_shape() or len(first.get_shape()) != 2:
                    return False
                if start >= (end := min(start + rows, first.get_shape()[0])):
                    break
                if not torch.equal(first[start:end].float(), second[start:end].float()):
                    return False
        return True

    def has(self, name: str) -> bool:
        return name in self._homes

    def check_all_read(self) -> None:
        if names := sorted(self._unread):
            listed = ", ".join(names[:3]) + f" and {len(names) - 3} more" * (len(names) > 3)
            raise ModelError(f"the weights in {self.folder} hold {listed}, which this config has no use for")

    def read(self, name: str, shape: tuple[int, ...], part: tuple[slice, ...], into: torch.Tensor) -> None:
        """Copies `part` of the named tensor, whose whole must have this shape. It begins with a slice."""
        if name == EMBEDDINGS and name not in self._homes and self.config.tied_embeddings:
            name = HEAD  # either name of a tied pair may be the one that was saved
        self._unread.discard(name)
        if name not in self._homes:
            raise ModelError(f"the weights in {self.folder} lack {name}")
        rows = max(_PIECE // math.prod(shape[1:]), 1)
        for start in range(0, len(into), rows):
            with _opened(self._homes[name]) as tensors:
                stored, first = tensors.get_slice(name), part[0].start + start
                if (found := tuple(stored.get_shape())) != shape:
                    raise ModelError(f"{name} has the shape {found}, but the config implies {shape}")
                if stored.get_dtype() not in ("F16", "BF16", "F32", "F64"):
                    raise ModelError(f"{name} has the unsupported dtype {stored.get_dtype()}")
                piece = into[start : start + rows]
                piece.copy_(stored[(slice(first, first + len(piece)), *part[1:])])
            if not all(map(math.isfinite, piece.aminmax())):
                raise ModelError(f"{name} holds a NaN, or a value that is infinite in {into.dtype}")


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
