"""Single compressed KV pages in host memory, and attention over lists of them."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, NamedTuple, Self, TypeAlias

import numpy as np
import numpy.typing as npt

from packdot import _core
from packdot._arrays import Array, on_host, shape_of
from packdot._device import DeviceLike, shared_device

Floats: TypeAlias = npt.NDArray[np.float32]
Kind: TypeAlias = Literal["keys", "values"]


def _is_keys(kind: Kind) -> bool:
    if kind not in ("keys", "values"):
        raise ValueError(f"kind must be 'keys' or 'values', not {kind!r}")
    return kind == "keys"


class SharedBasis:
    """The basis of "project:svd-shared" pages, which a device holds once for all of them."""

    def __init__(self, core: _core.SharedBasis) -> None:
        self._core = core

    @classmethod
    def fit(cls, keys: Array, format: str = "project:svd-shared", tokens: int = 64) -> Self:
        """Fits float32 [any, head_size], as they would be cut into pages of so many `tokens`."""
        _, size = shape_of("keys", keys, "any", "head_size")
        return cls(_core.SharedBasis.fit(keys, format, tokens, size))

    @classmethod
    def from_array(cls, basis: Array) -> Self:
        """Checks and copies what `array` gave."""
        shape = shape_of("basis", basis, "groups", "rank", "group")
        return cls(_core.SharedBasis.from_array(on_host(basis), shape))

    def array(self) -> npt.NDArray[np.float16]:
        """[groups, rank, group]. Store it beside the bytes of its pages."""
        shape, data = self._core.array()
        return np.frombuffer(data, np.float16).reshape(shape)


class KvPage:
    """The keys or the values of consecutive tokens in one head. It never changes."""

    def __init__(self, core: _core.KvPage) -> None:
        self._core = core
        self.format: str = core.format
        """The format that it got: a "lut4" page that would lose too much is "affine4"."""
        self.shape: tuple[int, int] = core.tokens, core.head_size
        self.basis = None if core.basis is None else SharedBasis(core.basis)
        """Of a "project:svd-shared" page, whose bytes do not hold it."""

    @classmethod
    def encode(
        cls, array: Array, format: str, kind: Kind, basis: SharedBasis | None = None
    ) -> Self:
        """Compresses float32 [tokens, head_size] to a format of docs/kv-formats.md.

        Without a `basis`, a page that needs one gets its own.
        """
        tokens, size = shape_of("array", array, "tokens", "head_size")
        shared = None if basis is None else basis._core
        return cls(_core.KvPage.encode(array, format, tokens, size, _is_keys(kind), shared))

    @classmethod
    def from_bytes(
        cls,
        data: bytes,
        format: str,
        kind: Kind,
        shape: tuple[int, int],
        basis: SharedBasis | None = None,
    ) -> Self:
        """Checks and copies `bytes(page)`, or a page that `kv_compress` wrote."""
        shared = None if basis is None else basis._core
        return cls(_core.KvPage.from_bytes(data, format, *shape, _is_keys(kind), shared))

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


class TraceStage(NamedTuple):
    """A batch is one upload, one launch over a run of like pages, or one softmax."""

    batches: int
    pages: int
    largest_batch: int
    milliseconds: float


@dataclass(frozen=True)
class KvTrace:
    """What calls of a `PageAttention` did.

    Attributes:
        payload_bytes_read: Once for each page that was scored or mixed, as is the metadata.
        host_to_device_bytes: Of pages, bases, queries and weights.
        max_temporary_bytes: The most of a kernel's inputs, outputs and workspace, without pages.
        stages: "prepare", "score", "softmax" and "mix".
        steps: Calls of `attend`, by their variant.
        kernels: Launches, by the kernel's name.
    """

    payload_bytes_read: int
    metadata_bytes_read: int
    host_to_device_bytes: int
    max_temporary_bytes: int
    cache_hits: int
    cache_misses: int
    cache_evictions: int
    cache_evicted_bytes: int
    max_resident_bytes: int
    stages: dict[str, TraceStage]
    steps: dict[str, int]
    kernels: dict[str, int]


class PageAttention:
    """Computes on pages in their stored form, on a device that keeps copies of them.

    Arguments are float32 in host memory, as are results. There is no mask and no scale.

    Args:
        budget_bytes: For the device's copies. The oldest go first.
        timed: Has the trace time its stages.
    """

    def __init__(
        self, device: DeviceLike = "auto", *, budget_bytes: int | None = None, timed: bool = False
    ) -> None:
        self._core = _core.PageAttention(shared_device(device)._core, budget_bytes, timed)

    def take_trace(self) -> KvTrace:
        """The counts of the calls since it was last taken."""
        fields = self._core.take_trace()
        fields["stages"] = {name: TraceStage(*each) for name, each in fields["stages"].items()}
        return KvTrace(**fields)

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
