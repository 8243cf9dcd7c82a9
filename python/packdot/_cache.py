"""The paged, compressed KV cache."""

import dataclasses
from collections.abc import Iterable, Mapping

from packdot import _core
from packdot._arrays import Array, ArrayT, check_optional, output, run, shape_of, stream_of
from packdot._attention import checked_scale
from packdot._device import DeviceLike, shared_device


@dataclasses.dataclass(frozen=True)
class KvOptions:
    """How a KV cache is kept; docs/kv-cache.md helps to choose. A preset's name will do for it.

    Attributes:
        preset: "f16", "compact", a page format such as "affine4", or a policy's .json file.
        keys: Another page format for the keys, as `values` is for the values.
        window: Another number of recent tokens to read as f16.
        sink: Another number of first tokens that stay f16.
        exact_layers: Layers that stay f16.
        shortlist: Attends only to this many pages, besides the first and the latest.
        sparse: Attends only to this many blocks that an FP4 index picks, the first and the last.
        fp4_index: Keeps the index of a model that has its own, such as MiniMax-M3, in FP4.
        formats: For a layer, or a (layer, KV head): a format, or those of (keys, values). A
            `KvCache` takes only layers.
    """

    preset: str = "f16"
    keys: str | None = None
    values: str | None = None
    window: int | None = None
    sink: int | None = None
    exact_layers: tuple[int, ...] = ()
    shortlist: int = 0
    sparse: int = 0
    fp4_index: bool = False
    formats: Mapping[int | tuple[int, int], str | tuple[str, str]] = dataclasses.field(
        default_factory=dict, hash=False
    )


def kv_options(kv: KvOptions | str) -> KvOptions:
    if not isinstance(kv, KvOptions | str):
        raise TypeError(f"kv must be a preset's name or KvOptions, not {type(kv).__name__}")
    return KvOptions(kv) if isinstance(kv, str) else kv


def core_options(kv: KvOptions | str) -> _core.KvOptions:
    options = kv_options(kv)
    formats = []
    for place, sides in options.formats.items():
        layer, head = place if isinstance(place, tuple) else (place, None)
        keys, values = (sides, sides) if isinstance(sides, str) else sides
        formats.append((layer, head, keys, values))
    fields = vars(options).copy()
    fields["formats"] = formats
    return _core.KvOptions(**fields)


def options_by_layer(kv: KvOptions | str, layers: int) -> list[KvOptions]:
    """For a model that gives each layer a `KvCache` of its own."""
    options = kv_options(kv)
    keys, values, window, sink, entries = core_options(options).resolved()
    shared = dataclasses.replace(
        options, preset="f16", keys=keys, values=values, window=window, sink=sink, exact_layers=()
    )
    own: dict[int, tuple[str, str]] = {}
    for layer, head, own_keys, own_values in entries:
        if not 0 <= layer < layers:
            raise ValueError(f"exact_layers and formats must be below {layers}, not {layer}")
        if head is not None or layer in own:
            raise ValueError(f"layer {layer} can have only one pair of formats in this cache")
        own[layer] = own_keys, own_values
    return [
        dataclasses.replace(shared, formats={0: own[layer]} if layer in own else {})
        for layer in range(layers)
    ]


class KvCache:
    """The KV cache of `LanguageModel`, for a model of your own.

    A pass is one `advance`, and then one `attend` for each layer, all from one thread and on one
    stream. Memory grows with use.

    Args:
        heads: The number of query heads.
        context: The most tokens in a sequence.
        sequences: Their number. Each starts empty.
        batch_tokens: The most tokens in a pass.
    """

    def __init__(
        self,
        *,
        layers: int,
        heads: int,
        kv_heads: int,
        head_size: int,
        context: int = 8192,
        sequences: int = 1,
        batch_tokens: int = 512,
        kv: KvOptions | str = "f16",
        device: DeviceLike = "cpu",
    ) -> None:
        self._device = shared_device(device)
        self._heads = heads, kv_heads, head_size
        self._tokens: int | str = "tokens"
        sizes = (layers, heads, kv_heads, head_size, context, sequences, batch_tokens)
        self._core = _core.KvCache(self._device._core, *sizes, core_options(kv))

    @property
    def lengths(self) -> list[int]:
        """The number of tokens in each sequence."""
        return self._core.lengths()

    @property
    def nbytes(self) -> int:
        """What the sequences hold now."""
        return self._core.nbytes()

    def advance(self, counts: Iterable[int]) -> None:
        """Begins a pass that adds counts[s] tokens to sequence s."""
        numbers = [int(count) for count in counts]
        self._core.advance(numbers, stream_of(self._device))
        self._tokens = sum(numbers)

    def attend(
        self,
        layer: int,
        q: ArrayT,
        k: Array,
        v: Array,
        *,
        scale: float | None = None,
        sinks: Array | None = None,
        mask: Array | None = None,
        out: ArrayT | None = None,
    ) -> ArrayT:
        """Stores k and v, and returns causal attention, shaped like q.

        Each is [tokens of the pass, its heads, head_size], with one sequence after another, and
        positions already applied. A CUDA graph can capture this call, though not `advance`. It then
        serves every later pass with as many tokens and as many busy sequences.

        Args:
            sinks: As for `packdot.attention`.
            mask: int32 [tokens, 2 · ⌈context / 64⌉]. A token sees key t of its sequence only if bit
                t % 32 of word t // 32 is set.
        """
        heads, kv_heads, size = self._heads
        shape = shape_of("q", q, self._tokens, heads, size)
        shape_of("k", k, shape[0], kv_heads, size)
        shape_of("v", v, shape[0], kv_heads, size)
        y = output(out, q, shape)
        check_optional("sinks", sinks, heads)
        softmax = (checked_scale(scale), sinks, mask)
        run(self._core.attend, "q", q, self._device, layer, q, k, v, y, *softmax)
        return y

    def truncate(self, sequence: int, length: int) -> None:
        """Forgets every token from `length` on.

        Any of the latest pass can be taken back. A cut inside an earlier page is refused if that
        page is shared, or has only its compressed copy left.
        """
        self._core.truncate(sequence, length)

    def reorder(self, sources: Iterable[int]) -> None:
        """Makes sequence s what sources[s] was. Copies share their full pages."""
        self._core.reorder([int(source) for source in sources], stream_of(self._device))
