"""Attention on pools of KV pages whose tables the caller keeps. KvCache keeps them itself.

A pool is `keys` and `values`, each [pages, kv_heads, page_tokens, head_size] and contiguous, where
page_tokens is a power of two from 16. Indices are int32, and one that is out of range reads and
writes nothing. An op runs where its arrays lie, unless `device` names a back end for them.
"""

from typing import NamedTuple

from packdot import _core
from packdot._arrays import Array, ArrayT, check_optional, dtype_name, output, run, shape_of
from packdot._batch import ragged_batch, sequences_of
from packdot._device import DeviceLike

NVFP4_GROUP = 16
NO_PACKED_PAGES = (None, None, "f16", "f16")


class PackedPages(NamedTuple):
    """A pool of compressed pages. Each array is uint8 [pages, kv_heads, page_bytes(its format)]."""

    keys: Array
    values: Array
    key_format: str
    value_format: str


def page_bytes(format: str, tokens: int, head_size: int) -> int:
    """The size of one head's page in a format such as "affine4" or "turbo3"."""
    return _core.page_bytes(format, tokens, head_size)


def _pool(keys: Array, values: Array) -> tuple[Array, Array, int, int]:
    shape = shape_of("keys", keys, "pages", "kv_heads", "page_tokens", "head_size")
    shape_of("values", values, *shape)
    if dtype_name(values) != dtype_name(keys):
        raise TypeError(f"values must be {dtype_name(keys)} as keys is, not {dtype_name(values)}")
    return keys, values, shape[1], shape[2]


def _check_packed(packed: PackedPages, keys: Array) -> None:
    _, heads, tokens, size = keys.shape
    key_bytes, value_bytes = (page_bytes(name, int(tokens), int(size)) for name in packed[2:])
    pages, _, _ = shape_of("packed.keys", packed.keys, "pages", heads, key_bytes)
    shape_of("packed.values", packed.values, pages, heads, value_bytes)


def _queries(
    q: Array, kv_heads: int, size: int, lse: Array | None, sinks: Array | None
) -> tuple[int, ...]:
    shape = shape_of("q", q, "tokens", "heads", size)
    if kv_heads == 0 or shape[1] % kv_heads != 0:
        raise ValueError(f"q has {shape[1]} heads, which is no multiple of {kv_heads} KV heads")
    check_optional("lse", lse, *shape[:2])
    check_optional("sinks", sinks, shape[1])
    if sinks is not None and lse is not None:
        raise ValueError("sinks and lse exclude each other")
    return shape


def checked_scale(scale: float | None) -> float:
    if scale == 0:
        raise ValueError("scale must not be 0")
    return 0.0 if scale is None else scale


def _causality(causal: bool, window: int | None) -> tuple[bool, int]:
    if window is not None and not causal:
        raise ValueError("window needs causal=True")
    if window is not None and not 1 <= window < 2**31:
        raise ValueError(f"window must be 1 to 2**31 - 1, not {window}")
    return causal, window or 0


def kv_append(
    k: Array,
    v: Array,
    keys: Array,
    values: Array,
    slots: Array,
    *,
    device: DeviceLike | None = None,
) -> None:
    """Stores k and v, [tokens, kv_heads, head_size], in a float16 pool.

    Token i goes to slots[i] = page * page_tokens + place, or nowhere for -1.
    """
    pool = _pool(keys, values)
    shape = shape_of("k", k, "tokens", keys.shape[1], keys.shape[3])
    shape_of("v", v, *shape)
    shape_of("slots", slots, shape[0])
    run(_core.kv_append, "k", k, device, k, v, pool, slots)


def kv_compress(
    keys: Array,
    values: Array,
    packed: PackedPages,
    sources: Array,
    targets: Array,
    *,
    device: DeviceLike | None = None,
) -> None:
    """Encodes the full page sources[i] of a float16 pool as page targets[i] of `packed`."""
    pool = _pool(keys, values)
    _check_packed(packed, keys)
    shape_of("targets", targets, *shape_of("sources", sources, "count"))
    run(_core.kv_compress, "keys", keys, device, pool, packed, sources, targets)


def attention(
    q: ArrayT,
    keys: Array,
    values: Array,
    page_table: Array,
    cu_seqlens_q: Array,
    lengths: Array,
    *,
    scale: float | None = None,
    causal: bool = True,
    window: int | None = None,
    sinks: Array | None = None,
    mask: Array | None = None,
    packed: PackedPages | None = None,
    packed_table: Array | None = None,
    exact_pages: int = 0,
    lse: Array | None = None,
    out: ArrayT | None = None,
    device: DeviceLike | None = None,
) -> ArrayT:
    """Softmax attention for a ragged batch, whose keys are already in the pool.

    Args:
        q: [tokens, heads, head_size]. A sequence's queries are its last tokens.
        keys: float16, or bfloat16 if there is no `packed`; so is `values`.
        page_table: [sequences, most pages in one].
        cu_seqlens_q: [sequences + 1], the running total of queries.
        lengths: [sequences], the number of keys.
        scale: Multiplies q . k. The default is head_size ** -0.5.
        window: A query sees only this many keys, its own included. The entries of pages before
            a sequence's earliest window are never read.
        sinks: float32 [heads], the score of one more key, whose value is zero. Not with `lse`.
        mask: int32 [tokens, 2 * ceil(most pages * page_tokens / 64)]. A token sees key t only if
            bit t % 32 of its word t // 32 is set, and `causal` still holds. Not with `window`.
        packed: Compressed pages, which `packed_table` lists as `page_table` does, with -1 where a
            page has no such copy. Of two copies, a query reads the exact one for its own page and
            the `exact_pages` before it.
        lse: float32 [tokens, heads], which gets the log of each softmax's sum.
        out: Takes the result, which is shaped like `q`.
    """
    pool = _pool(keys, values)
    y = output(out, q, _queries(q, keys.shape[1], keys.shape[3], lse, sinks))
    sequences = sequences_of(cu_seqlens_q)
    table = shape_of("page_table", page_table, sequences, "most pages")
    shape_of("lengths", lengths, sequences)
    check_optional("packed_table", packed_table, *table)
    check_optional("mask", mask, q.shape[0], (table[1] * keys.shape[2] + 63) // 64 * 2)
    if mask is not None and window is not None:
        raise ValueError("mask and window exclude each other")
    if (packed is None) != (packed_table is None):
        raise ValueError("packed and packed_table go together")
    if packed is not None:
        _check_packed(packed, keys)
    batch = (page_table, cu_seqlens_q, lengths)
    compressed = (packed or NO_PACKED_PAGES, packed_table, exact_pages)
    run(
        _core.attention,
        "q",
        q,
        device,
        q,
        pool,
        *batch,
        y,
        lse,
        checked_scale(scale),
        *_causality(causal, window),
        *compressed,
        sinks,
        mask,
    )
    return y


def sparse_attention(
    q: ArrayT,
    keys: Array,
    values: Array,
    blocks: Array,
    cu_seqlens_q: Array,
    cu_seqlens_k: Array,
    cu_page_offsets: Array,
    kv_indices: Array,
    *,
    scale: float | None = None,
    causal: bool = False,
    window: int | None = None,
    sinks: Array | None = None,
    qo_offset: Array | None = None,
    key_scales: Array | None = None,
    value_scales: Array | None = None,
    key_tensor_scale: float = 1.0,
    value_tensor_scale: float = 1.0,
    lse: Array | None = None,
    out: ArrayT | None = None,
    device: DeviceLike | None = None,
) -> ArrayT:
    """The third step of the indexer: exact attention to the listed blocks of 128 keys.

    The batch is described as for `block_scores`, and the rest as for `attention`.

    Args:
        keys: float16, bfloat16, or the bytes of E4M3. With `key_scales`, nvfp4 codes, two to a
            byte. So is `values`. A page has at most 128 tokens.
        blocks: int32 [tokens, kv_heads or heads, topk], as `top_blocks` gives them.
        key_scales: The bytes of E4M3, [pages, kv_heads, page_tokens, head_size / 16].
        key_tensor_scale: Multiplies every key.
    """
    pool = _pool(keys, values)
    if dtype_name(keys).startswith(("float8", "int8")) and dtype_name(keys) != "float8_e4m3fn":
        raise TypeError(f"keys of one byte must be float8_e4m3fn or uint8, not {dtype_name(keys)}")
    size = keys.shape[3] * (1 if key_scales is None else 2)
    tokens, heads, _ = shape = _queries(q, keys.shape[1], size, lse, sinks)
    if (key_scales is None) != (value_scales is None):
        raise ValueError("key_scales and value_scales go together")
    check_optional("key_scales", key_scales, *keys.shape[:3], size // NVFP4_GROUP)
    check_optional("value_scales", value_scales, *keys.shape[:3], size // NVFP4_GROUP)
    _, lists, _ = shape_of("blocks", blocks, tokens, "lists", "topk")
    if lists not in (keys.shape[1], heads):
        raise ValueError(f"blocks must have {keys.shape[1]} or {heads} lists a token, not {lists}")
    batch = ragged_batch(cu_seqlens_q, cu_seqlens_k, cu_page_offsets, kv_indices, qo_offset, causal)
    scales = (key_scales, value_scales, key_tensor_scale, value_tensor_scale)
    y = output(out, q, shape)
    rest = (blocks, lists != keys.shape[1], batch, y, lse, checked_scale(scale))
    softmax = (*_causality(causal, window), sinks)
    run(_core.sparse_attention, "q", q, device, q, pool, scales, *rest, *softmax)
    return y
