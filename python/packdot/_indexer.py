"""The FP4 block indexer: `block_scores`, then `top_blocks`, then `sparse_attention`.

An index vector is 128 elements in 64 bytes, with 8 scales in "nvfp4" or 4 in "mxfp4". Scales are
bytes, or PyTorch's float8_e4m3fn and float8_e8m0fnu. docs/sparse-attention.md has their layouts.
"""

from packdot import _core
from packdot._arrays import (
    Array,
    ArrayT,
    any_shape,
    check_optional,
    dtype_name,
    empty,
    output,
    run,
    shape_of,
)
from packdot._batch import BLOCK_TOKENS, ragged_batch
from packdot._device import DeviceLike

VECTOR_SIZE = 128
VECTOR_BYTES = 64
SCALES = {"mxfp4": (4, "float8_e8m0fnu"), "nvfp4": (8, "float8_e4m3fn")}
LAYOUTS = ("public", "preordered_mma")


def scales_of(fp4_format: str) -> tuple[int, str]:
    if fp4_format.lower() not in SCALES:
        raise ValueError(f"fp4_format must be 'mxfp4' or 'nvfp4', not {fp4_format!r}")
    return SCALES[fp4_format.lower()]


def _scales_shape(vectors: tuple[int, ...], fp4_format: str, layout: str) -> tuple[int, ...]:
    """For queries, [tokens, heads], or a pool of keys, [pages, heads, 128]."""
    count, _ = scales_of(fp4_format)
    if layout.lower() not in LAYOUTS:
        raise ValueError(f"scale_layout must be 'public' or 'preordered_mma', not {layout!r}")
    if layout.lower() == "public":
        return *vectors, count
    if len(vectors) == 2:
        return vectors[1], (vectors[0] + BLOCK_TOKENS - 1) // BLOCK_TOKENS, count // 4, 32, 4, 4
    return vectors[0] * vectors[1], 1, count // 4, 32, 4, 4


def _check_scales(
    name: str, scales: Array, vectors: tuple[int, ...], fp4_format: str, layout: str
) -> None:
    shape_of(name, scales, *_scales_shape(vectors, fp4_format, layout))
    _, float8 = scales_of(fp4_format)
    if dtype_name(scales) not in (float8, "uint8"):
        given = dtype_name(scales)
        raise TypeError(f"{name} must be {float8} or uint8 for {fp4_format}, not {given}")


def _vectors(name: str, codes: Array, *axes: int | str) -> tuple[int, ...]:
    shape = shape_of(name, codes, *axes, VECTOR_BYTES)
    if dtype_name(codes) not in ("uint8", "int8", "float4_e2m1fn_x2"):
        raise TypeError(f"{name} must be uint8 or float4_e2m1fn_x2, not {dtype_name(codes)}")
    return shape[:-1]


def _queries(q: Array, q_scale: Array | None, fp4_format: str, layout: str) -> tuple[int, ...]:
    """Returns [tokens, heads]."""
    if q_scale is not None:
        queries = _vectors("q", q, "tokens", "heads")
        _check_scales("q_scale", q_scale, queries, fp4_format, layout)
        return queries
    queries = shape_of("without q_scale, q", q, "tokens", "heads", VECTOR_SIZE)[:2]
    if dtype_name(q) not in ("float8_e4m3fn", "uint8"):
        raise TypeError(f"without q_scale, q must be float8_e4m3fn or uint8, not {dtype_name(q)}")
    return queries


def _key_heads(k: Array, k_scale: Array | None, fp4_format: str, layout: str) -> int:
    if k_scale is not None:
        pool = _vectors("k", k, "pages", "key_heads", BLOCK_TOKENS)
        _check_scales("k_scale", k_scale, pool, fp4_format, layout)
        return pool[1]
    if layout.lower() != "public":
        raise ValueError(f"without k_scale, scale_layout must be 'public', not {layout!r}")
    heads = () if len(any_shape("k", k)) == 3 else ("key_heads",)
    size = VECTOR_BYTES + scales_of(fp4_format)[0]
    shape = shape_of("without k_scale, k", k, "pages", *heads, BLOCK_TOKENS, size)
    if dtype_name(k) != "uint8":
        raise TypeError(f"without k_scale, k must be uint8, not {dtype_name(k)}")
    return shape[1] if heads else 1


def index_quantize(
    x: ArrayT,
    *,
    fp4_format: str = "nvfp4",
    scale_layout: str = "public",
    tensor_scale: float = 1.0,
    device: DeviceLike | None = None,
) -> tuple[ArrayT, ArrayT]:
    """Makes index queries of x, [tokens, heads, at most 128]. Returns their codes and scales.

    nvfp4 stores x / tensor_scale, and holds magnitudes up to 2688.
    """
    vectors = shape_of("x", x, "tokens", "heads", "size")[:2]
    codes = empty(x, (*vectors, VECTOR_BYTES), "uint8")
    scales = empty(x, _scales_shape(vectors, fp4_format, scale_layout), "uint8")
    names = (fp4_format, scale_layout)
    run(_core.index_quantize, "x", x, device, x, codes, scales, names, tensor_scale)
    return codes, scales


def index_append(
    x: Array,
    k: Array,
    k_scale: Array | None,
    slots: Array,
    *,
    fp4_format: str = "nvfp4",
    scale_layout: str = "public",
    tensor_scale: float = 1.0,
    device: DeviceLike | None = None,
) -> None:
    """Stores x, [tokens, heads, at most 128], in the pool of index keys `k` and `k_scale`.

    Token i goes to slots[i] = page * 128 + place. Keys that are ranked together need the same
    `tensor_scale`. The pool has either form that `block_scores` takes.
    """
    heads = _key_heads(k, k_scale, fp4_format, scale_layout)
    tokens = shape_of("x", x, "tokens", heads, "size")[0]
    shape_of("slots", slots, tokens)
    names = (fp4_format, scale_layout)
    run(_core.index_append, "x", x, device, x, k, k_scale, heads, slots, names, tensor_scale)


def reorder_scales(
    scales: ArrayT, *, fp4_format: str = "nvfp4", device: DeviceLike | None = None
) -> ArrayT:
    """Copies the public scales of queries or of a pool of keys to the layout "preordered_mma"."""
    if len(any_shape("scales", scales)) == 4:
        vectors = shape_of("scales", scales, "pages", "heads", BLOCK_TOKENS, "scales")[:3]
        rows, heads = vectors[0] * vectors[1] * BLOCK_TOKENS, 1
    else:
        rows, heads = vectors = shape_of("scales", scales, "tokens", "heads", "scales")[:2]
    _check_scales("scales", scales, vectors, fp4_format, "public")
    y = empty(scales, _scales_shape(vectors, fp4_format, "preordered_mma"))
    run(_core.reorder_scales, "scales", scales, device, scales, y, rows, heads, fp4_format)
    return y


def block_scores(
    q: ArrayT,
    k: Array,
    q_scale: Array | None,
    k_scale: Array | None,
    cu_seqlens_q: Array,
    cu_seqlens_k: Array,
    cu_page_offsets: Array,
    kv_indices: Array,
    *,
    max_seqlen_k: int,
    max_seqlen_q: int | None = None,
    fp4_format: str = "nvfp4",
    scale_layout: str = "public",
    causal: bool = False,
    qo_offset: Array | None = None,
    num_valid: Array | None = None,
    out: ArrayT | None = None,
    device: DeviceLike | None = None,
) -> ArrayT:
    """The first step: each query's largest dot product in each block of 128 keys.

    Returns float32 [heads, blocks of max_seqlen_k, tokens], with -inf where a query sees no key.
    Indices are int32. On a CPU their contents are checked; on a GPU, bad ones make keys absent.

    Args:
        q: [tokens, heads, 64], the queries of all sequences.
        k: [pages, key_heads, 128, 64], a pool of keys.
        q_scale: If None, q is FP8 (E4M3), [tokens, heads, 128].
        k_scale: If None, k is vLLM's [pages, 128, 72], or 68 for mxfp4: a page has all its codes,
            and then its scales, which are public. An axis of key heads may follow the first.
        cu_seqlens_q: [sequences + 1], the running total of queries; `cu_seqlens_k` is that of keys.
        cu_page_offsets: [sequences + 1], where each sequence's entries start in `kv_indices`.
        kv_indices: The page of each block.
        causal: Query i sees the keys up to i + qo_offset[sequence]. By default, a sequence's last
            query lines up with its last key.
        num_valid: int32 [tokens], which gets the number of blocks up to each query's last key.
    """
    tokens, heads = _queries(q, q_scale, fp4_format, scale_layout)
    key_heads = _key_heads(k, k_scale, fp4_format, scale_layout)
    if key_heads == 0 or heads % key_heads != 0:
        raise ValueError(f"q has {heads} heads, which is no multiple of the {key_heads} of k")
    batch = ragged_batch(cu_seqlens_q, cu_seqlens_k, cu_page_offsets, kv_indices, qo_offset, causal)
    check_optional("num_valid", num_valid, tokens)
    bounds = (tokens if max_seqlen_q is None else max_seqlen_q, max_seqlen_k)
    if bounds[0] < 0 or bounds[1] < 0:
        raise ValueError(f"max_seqlen_q and max_seqlen_k must be at least 0, not {bounds}")
    blocks = (max_seqlen_k + BLOCK_TOKENS - 1) // BLOCK_TOKENS
    y = output(out, q, (heads, blocks, tokens), "float32")
    rest = (batch, *bounds, (fp4_format, scale_layout), causal, y, num_valid)
    run(_core.block_scores, "q", q, device, q, k, q_scale, k_scale, key_heads, *rest)
    return y


def top_blocks(
    scores: ArrayT,
    topk: int,
    *,
    num_valid: Array | None = None,
    force_begin: int = 0,
    force_end: int = 0,
    out: ArrayT | None = None,
    device: DeviceLike | None = None,
) -> ArrayT:
    """The second step: the best blocks of each query, in ascending order, and then -1.

    Returns int32 [tokens, heads, topk]. Of equal scores, the lower block wins.

    Args:
        scores: float32 [heads, blocks, tokens].
        num_valid: int32 [tokens]. Only this many blocks are candidates.
        force_begin: Always takes this many of the first candidates, and `force_end` of the last.
    """
    heads, _, tokens = shape_of("scores", scores, "heads", "blocks", "tokens")
    check_optional("num_valid", num_valid, tokens)
    if topk < 1:
        raise ValueError(f"topk must be at least 1, not {topk}")
    if force_begin < 0 or force_end < 0 or force_begin + force_end > topk:
        forced = f"{force_begin} and {force_end}"
        raise ValueError(
            f"force_begin and force_end must fit in a topk of {topk}, but are {forced}"
        )
    y = output(out, scores, (tokens, heads, topk), "int32")
    rest = (heads, num_valid, force_begin, force_end, y)
    run(_core.top_blocks, "scores", scores, device, scores, *rest)
    return y
