"""LoRA adapters."""

import os
from collections.abc import Iterable, Mapping
from typing import TypeAlias

from packdot import _core

_Path: TypeAlias = str | os.PathLike[str]
Loras: TypeAlias = _Path | Iterable[_Path] | Mapping[_Path, float]
Adapters: TypeAlias = Mapping[str, _Path]


def scaled(loras: Loras) -> list[tuple[_Path, float]]:
    if isinstance(loras, str | os.PathLike):
        return [(loras, 1.0)]
    return list(loras.items()) if isinstance(loras, Mapping) else [(each, 1.0) for each in loras]


def with_loras(model: _core.Checkpoint, loras: Loras) -> _core.Checkpoint:
    opened = [_core.Adapter.open(path, scale, model) for path, scale in scaled(loras)]
    return _core.with_adapters(model, opened) if opened else model


def open_adapters(base: _core.Checkpoint, adapters: Adapters | None) -> list[_core.Adapter]:
    if not isinstance(adapters, Mapping | None):
        raise TypeError(f"adapters must map names to paths, not be {adapters!r}")
    opened = []
    for name, path in (adapters or {}).items():
        opened.append(_core.Adapter.open(path, 1.0, base))
        opened[-1].name = name
    return opened
