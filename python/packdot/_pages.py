"""Single compressed KV pages in host memory, and attention over lists of them."""

from collections.abc import Iterable
from typing import Literal, Self, TypeAlias

import numpy as np
import numpy.typing as npt

from packdot import _core
from packdot._arrays import Array, shape_of
from packdot._device import DeviceLike, shared_device

Floats: TypeAlias = npt.NDArray[np.float32]
Kind: TypeAlias = Literal["keys", "values"]


def _is_keys(kind: Kind) -> bool:
    if kind not in ("keys", "values"):
        raise ValueError(f"kind must be 'keys' or 'values', not {kind!r}")
    return kind == "keys"


class KvPage:
    """The keys or the values of consecutive tokens in one head. It never changes."""

    def __init__(self, core: _core.KvPage) -> None:
        self._core = core
        self.format: str = core.format
        """The format that it got: a "lut4" page that would lose too much is "affine4"."""
        self.shape: tuple[int, int] = core.tokens, core.head_size

    @classmethod
    def encode(cls, array: Array, format: str, kind: Kind) -> Self:
        """Compresses float32 [tokens, head_size] to a format of docs/kv-formats.md."""
        tokens, size = shape_of("array", array, "tokens", "head_size")
        return cls(_core.KvPage.encode(array, format, tokens, size, _is_keys(kind)))

    @classmethod
    def from_bytes(cls, data: bytes, format: str, kind: Kind, shape: tuple[int, int]) -> Self:
        """Checks and copies `bytes(page)`, or a page that `kv_compress` wrote."""
        return cls(_core.KvPage.from_bytes(data, format, *shape, _is_keys(kind)))

    def decode(self) -> Floats:
        """[tokens, head_size]. Attention does not need it."""
        return self._core.decode().reshape(self.shape)

    def __bytes__(self) -> bytes:
        return self._core.bytes()

    def __repr__(self) -> str:
        return f"<packdot.KvPage {self.format} {list(self.shape)}>"


def _cores(name: str, pages: Iterable[KvPage]) -> list[_core.KvPage]:
    listed = list(pages)
    if not listed or not all(isinstance(page, KvPage) for page in listed):
        raise TypeError(f"{name} must be one or more KvPages")
    return [page._core for page in listed]


class PageAttention:
    """Computes on pages in their stored form, on a device that keeps copies of them.

    Arguments are float32 in host memory, as are results. There is no mask and no scale.

    Args:
        budget_bytes: For the device's copies. The oldest go first.
    """

    def __init__(self, device: DeviceLike = "auto", *, budget_bytes: int | None = None) -> None:
        self._core = _core.PageAttention(shared_device(device)._core, budget_bytes)

    def score(self, q: Array, keys: Iterable[KvPage]) -> Floats:
        """[queries, tokens]: each row of q, [queries, head_size], times each key."""
        pages = _cores("keys", keys)
        rows, _ = shape_of("q", q, "queries", pages[0].head_size)
        return self._core.score(q, rows, pages).reshape(rows, -1)

    def mix(self, weights: Array, values: Iterable[KvPage]) -> Floats:
        """[queries, head_size]: `weights`, [queries, tokens], times the values."""
        pages = _cores("values", values)
        rows, _ = shape_of("weights", weights, "queries", sum(page.tokens for page in pages))
        return self._core.mix(weights, rows, pages).reshape(rows, -1)

    def attend(self, q: Array, keys: Iterable[KvPage], values: Iterable[KvPage]) -> Floats:
        """[queries, head_size]: softmax(q @ keys.T) @ values."""
        pages = _cores("keys", keys)
        rows, _ = shape_of("q", q, "queries", pages[0].head_size)
        return self._core.attend(q, rows, pages, _cores("values", values)).reshape(rows, -1)
