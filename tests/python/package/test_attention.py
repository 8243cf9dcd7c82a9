"""KV pages, the cache and the indexer's steps, on NumPy arrays."""

import numpy as np
import pytest
from expected import (
    causal,
    decode_fp4,
    e4m3,
    i32,
    mask_of,
    normal,
    softmax_attention,
    tokens_of,
    windowed,
    with_sinks,
)

import packdot as pd


def test_appended_pages_give_causal_attention():
    keys, values = np.full((2, 4, 2, 16, 32), np.nan, np.float16)
    q, k, v = normal(3, 4, 32), normal(21, 2, 32, seed=1), normal(21, 2, 32, seed=2)
    pd.kv_append(k, v, keys, values, i32(*range(48, 64), *range(16, 21)))
    lse = np.empty((3, 4), np.float32)
    y = pd.attention(q, keys, values, i32([3, 1]), i32(0, 3), i32(21), scale=0.1, lse=lse)
    expected, expected_lse = softmax_attention(q, k, v, causal(3, 21), 0.1)
    np.testing.assert_allclose(y, expected, atol=2e-3)
    np.testing.assert_allclose(lse, expected_lse, atol=2e-3)


@pytest.mark.parametrize("window", [1, 37, 1000])
def test_a_window_hides_earlier_keys(window):
    keys, values = normal(2, 3, 2, 128, 32, dtype=np.float16)
    q, pages = normal(5, 4, 32), i32(2, 0, 1)
    k, v = tokens_of(keys, pages, 280), tokens_of(values, pages, 280)
    visible = windowed(5, 280, window)
    y = pd.attention(q, keys, values, pages[None], i32(0, 5), i32(280), window=window)
    np.testing.assert_allclose(y, softmax_attention(q, k, v, visible)[0], atol=2e-3)

    blocks, batch = np.tile(i32(0, 2), (5, 2, 1)), (i32(0, 5), i32(0, 280), i32(0, 3), pages)
    y = pd.sparse_attention(q, keys, values, blocks, *batch, causal=True, window=window)
    listed = np.arange(280) // 128 != 1
    np.testing.assert_allclose(y, softmax_attention(q, k, v, visible & listed)[0], atol=2e-3)


def test_a_window_is_causal_and_not_empty():
    keys = np.zeros((1, 1, 16, 32), np.float16)
    arguments = normal(1, 1, 32), keys, keys, i32([0]), i32(0, 1), i32(4)
    with pytest.raises(ValueError, match="window needs causal=True"):
        pd.attention(*arguments, window=2, causal=False)
    with pytest.raises(ValueError, match="window must be 1 to"):
        pd.attention(*arguments, window=0)


def test_sinks_take_weight_and_a_mask_hides_keys():
    keys, values = normal(2, 3, 2, 16, 32, dtype=np.float16)
    q, pages, sinks = normal(5, 4, 32), i32(2, 0, 1), 3 + normal(4)
    k, v = tokens_of(keys, pages, 40), tokens_of(values, pages, 40)
    arguments = q, keys, values, pages[None], i32(0, 5), i32(40)
    expected = with_sinks(*softmax_attention(q, k, v, causal(5, 40)), sinks)
    np.testing.assert_allclose(pd.attention(*arguments, sinks=sinks), expected, atol=1e-4)

    blocks, batch = np.zeros((5, 2, 1), np.int32), (i32(0, 5), i32(0, 40), i32(0, 3), pages)
    y = pd.sparse_attention(q, keys, values, blocks, *batch, causal=True, sinks=sinks)
    np.testing.assert_allclose(y, expected, atol=1e-4)

    visible = normal(5, 64) > 0
    expected, _ = softmax_attention(q, k, v, causal(5, 40) & visible[:, None, :40])
    np.testing.assert_allclose(pd.attention(*arguments, mask=mask_of(visible)), expected, atol=1e-4)


def test_refusals_of_sinks_and_masks_name_the_argument():
    keys = np.zeros((1, 1, 16, 32), np.float16)
    for options, kind, cause in [
        ({"sinks": normal(1)}, ValueError, r"sinks must have the shape \[2\]"),
        ({"sinks": normal(2, dtype=np.float16)}, TypeError, "sinks must be float32"),
        ({"sinks": normal(2), "lse": normal(1, 2)}, ValueError, "sinks and lse exclude"),
        ({"mask": i32([1])}, ValueError, r"mask must have the shape \[1, 2\]"),
        ({"mask": normal(1, 2)}, TypeError, "mask must be int32"),
        ({"mask": i32([1, 0]), "window": 2}, ValueError, "mask and window exclude"),
    ]:
        with pytest.raises(kind, match=cause):
            pd.attention(normal(1, 2, 32), keys, keys, i32([0]), i32(0, 1), i32(4), **options)


def test_one_array_may_be_both_keys_and_values():
    pool, q, k = np.zeros((1, 1, 32, 576), np.float16), normal(2, 4, 576), normal(20, 1, 576)
    pd.kv_append(k, k, pool, pool, i32(*range(20)))
    y = pd.attention(q, pool, pool, i32([0]), i32(0, 2), i32(20))
    np.testing.assert_allclose(y, softmax_attention(q, k, k, causal(2, 20))[0], atol=2e-3)


def test_compressed_pages_are_read_as_they_decode():
    keys, values = normal(2, 2, 1, 64, 64, dtype=np.float16)
    formats = {"keys": "affine4:g64:per-channel", "values": "turbo3"}
    pools = [np.zeros((1, 1, pd.page_bytes(name, 64, 64)), np.uint8) for name in formats.values()]
    packed = pd.PackedPages(*pools, *formats.values())
    pd.kv_compress(keys, values, packed, i32(1), i32(0))
    pages = [
        pd.KvPage.from_bytes(pool.tobytes(), name, kind, (64, 64))
        for pool, (kind, name) in zip(pools, formats.items(), strict=True)
    ]
    assert bytes(pages[0]) == bytes(
        pd.KvPage.encode(keys[1, 0].astype(np.float32), formats["keys"], "keys")
    )

    q = normal(1, 2, 64)
    y = pd.attention(
        q, keys, values, i32([-1, 0]), i32(0, 1), i32(70), packed=packed, packed_table=i32([0, -1])
    )
    k, v = (
        np.concatenate([page.decode(), pool[0, 0, :6]])[:, None]
        for page, pool in zip(pages, (keys, values), strict=True)
    )
    np.testing.assert_allclose(y, softmax_attention(q, k, v, True)[0], atol=1e-3)


def test_host_pages_of_mixed_formats_are_scored_and_mixed():
    names = ["affine4", "lut4", "f16"]
    keys = [pd.KvPage.encode(normal(20, 32, seed=i), name, "keys") for i, name in enumerate(names)]
    values = [pd.KvPage.encode(normal(20, 32, seed=9), name, "values") for name in names]
    k, v = (np.concatenate([page.decode() for page in pages]) for pages in (keys, values))
    attention, q = pd.PageAttention("cpu"), normal(2, 32) / 4
    scores = attention.score(q, keys)
    np.testing.assert_allclose(scores, q @ k.T, atol=1e-4)
    weights = np.exp(scores) / np.exp(scores).sum(1, keepdims=True)
    np.testing.assert_allclose(attention.mix(weights, values), weights @ v, atol=1e-4)
    np.testing.assert_allclose(attention.attend(q, keys, values), weights @ v, atol=1e-4)
    with pytest.raises(pd.Error, match="other kind"):
        attention.score(q, values)


def test_the_cache_keeps_its_own_tables():
    kv = pd.KvOptions("affine2", window=64, exact_layers=(1,))
    cache = pd.KvCache(layers=2, heads=2, kv_heads=1, head_size=32, sequences=2, kv=kv)
    q, k, v = normal(301, 2, 32), normal(301, 1, 32, seed=1), normal(301, 1, 32, seed=2)
    for rows, counts in [(slice(300), [0, 300]), (slice(300, 301), [1, 0])]:
        cache.advance(counts)
        coarse, exact = (cache.attend(layer, q[rows], k[rows], v[rows]) for layer in (0, 1))
        cache.reorder([1, 1] if counts[1] else [0, 1])
    assert cache.lengths == [301, 300]
    expected, _ = softmax_attention(q[300:], k, v, True)
    assert np.abs(exact - expected).max() < 1e-3 < np.abs(coarse - expected).max() < 0.2
    cache.advance([1, 1])
    with pytest.raises(ValueError, match=r"q must have the shape \[2, 2, 32\]"):
        cache.attend(0, q[:3], k[:3], v[:3])
    for sequence in (0, 1):
        cache.truncate(sequence, 0)
    assert cache.nbytes == 0


class Sparse:
    """Two sequences, of 300 and 130 keys, in shuffled pages."""

    batch = (i32(0, 5, 7), i32(0, 300, 430), i32(0, 3, 5), i32(4, 0, 2, 1, 3))
    parts = [(slice(0, 5), [4, 0, 2], 300), (slice(5, 7), [1, 3], 130)]

    def __init__(self):
        self.q, self.q_scale = pd.index_quantize(normal(7, 2, 128))
        self.k, self.k_scale = (
            np.zeros((5, 1, 128, 64), np.uint8),
            np.zeros((5, 1, 128, 8), np.uint8),
        )
        self.index_keys = normal(640, 1, 128)
        pd.index_append(self.index_keys, self.k, self.k_scale, i32(*range(640)))

    def scores(self, **changes):
        names = ("cu_seqlens_q", "cu_seqlens_k", "cu_page_offsets", "kv_indices")
        arguments = {name: getattr(self, name) for name in ("q", "k", "q_scale", "k_scale")}
        arguments |= dict(zip(names, self.batch, strict=True))
        return pd.block_scores(**arguments | {"max_seqlen_k": 300, "causal": True} | changes)


def test_the_three_steps_follow_their_formulas():
    case, valid = Sparse(), np.zeros(7, np.int32)
    scores = case.scores(num_valid=valid)
    index_q, index_k = (
        decode_fp4(case.q, e4m3(case.q_scale)),
        decode_fp4(case.k, e4m3(case.k_scale)),
    )
    assert np.corrcoef(index_k.ravel(), case.index_keys.ravel())[0, 1] > 0.99
    reordered = {name: pd.reorder_scales(getattr(case, name)) for name in ("q_scale", "k_scale")}
    np.testing.assert_array_equal(case.scores(**reordered, scale_layout="preordered_mma"), scores)
    blocks = pd.top_blocks(scores, 2, num_valid=valid, force_end=1)
    q, (keys, values) = normal(7, 4, 64), normal(2, 5, 2, 128, 64, dtype=np.float16)
    y = pd.sparse_attention(q, keys, values, blocks, *case.batch, causal=True)

    for rows, pages, length in case.parts:
        seen = causal(rows.stop - rows.start, length)
        dots = np.where(seen, index_q[rows] @ tokens_of(index_k, pages, length)[:, 0].T, -np.inf)
        best = np.stack([dots[..., at : at + 128].max(2) for at in range(0, length, 128)], -1)
        np.testing.assert_allclose(
            scores[:, : len(pages), rows], best.transpose(1, 2, 0), rtol=1e-5
        )
        assert (scores[:, len(pages) :, rows] == -np.inf).all()
        np.testing.assert_array_equal(blocks[rows, :, 0], best[..., :-1].argmax(2))
        assert (blocks[rows, :, 1] == len(pages) - 1).all()
        listed = (np.arange(length) // 128 == blocks[rows, :, :, None]).any(2).repeat(2, 1)
        k, v = (tokens_of(pool, pages, length) for pool in (keys, values))
        np.testing.assert_allclose(
            y[rows], softmax_attention(q[rows], k, v, seen & listed)[0], atol=1e-4
        )


def test_fp8_queries_on_vllms_pages():
    case = Sparse()
    pages = len(case.k)
    # vLLM may pad its pages to the size of other layers'.
    pool = np.zeros((pages, 10240), np.uint8)[:, : 128 * 72].reshape(pages, 128, 72)
    keys = case.index_keys.reshape(-1, 1, 128)
    pd.index_append(keys, pool, None, np.arange(len(keys), dtype=np.int32))
    parts = [case.k.reshape(pages, -1), case.k_scale.reshape(pages, -1)]
    np.testing.assert_array_equal(pool.reshape(pages, -1), np.concatenate(parts, 1))

    q = np.random.default_rng(0).integers(0x7F, size=(7, 2, 128), dtype=np.uint8)
    q[..., ::3] |= 0x80
    scores = case.scores(q=q, q_scale=None, k=pool, k_scale=None)
    index_k = decode_fp4(case.k, e4m3(case.k_scale))
    for rows, own, length in case.parts:
        dots = e4m3(q[rows]) @ tokens_of(index_k, own, length)[:, 0].T
        dots = np.where(causal(rows.stop - rows.start, length), dots, -np.inf)
        best = np.stack([dots[..., at : at + 128].max(2) for at in range(0, length, 128)], -1)
        np.testing.assert_allclose(scores[:, : len(own), rows], best.transpose(1, 2, 0), rtol=1e-5)

    with pytest.raises(
        ValueError, match=r"without q_scale, q must have the shape \[tokens, heads, 128"
    ):
        case.scores(q_scale=None)
    with pytest.raises(ValueError, match=r"without k_scale, k must have the shape .* 128, 72\]"):
        case.scores(k_scale=None)
    with pytest.raises(ValueError, match="without k_scale, scale_layout must be 'public'"):
        case.scores(q=q, q_scale=None, k=pool, k_scale=None, scale_layout="preordered_mma")


@pytest.mark.parametrize("coding", ["e4m3", "nvfp4"])
def test_sparse_attention_reads_coded_pools_with_a_list_for_each_head(coding):
    random = np.random.default_rng(0)
    if coding == "e4m3":
        pools, options = random.integers(0x40, size=(2, 4, 1, 64, 32), dtype=np.uint8), {}
        decoded = e4m3(pools)
    else:
        pools = random.integers(256, size=(2, 4, 1, 64, 16), dtype=np.uint8)
        scales = random.integers(0x20, 0x30, size=(2, 4, 1, 64, 2), dtype=np.uint8)
        options, decoded = (
            {"key_scales": scales[0], "value_scales": scales[1]},
            decode_fp4(pools, e4m3(scales)),
        )
    q, batch = normal(1, 2, 32), (i32(0, 1), i32(0, 200), i32(0, 4), i32(0, 1, 2, 3))
    y = pd.sparse_attention(q, *pools, i32([[1], [0]]), *batch, value_tensor_scale=2, **options)
    k, v = (tokens_of(pool, range(4), 200) for pool in decoded)
    listed = np.arange(200) // 128 == np.array([[1], [0]])
    np.testing.assert_allclose(y, softmax_attention(q, k, 2 * v, listed)[0], atol=1e-4)


@pytest.mark.parametrize(
    ("change", "kind", "message"),
    [
        ({"q": np.zeros((7, 2, 32), np.uint8)}, ValueError, "q must have the shape"),
        ({"k": np.zeros((5, 1, 64, 64), np.uint8)}, ValueError, "k must have the shape"),
        ({"k": np.zeros((5, 1, 128, 64), np.float32)}, TypeError, "k must be uint8"),
        (
            {"q_scale": np.zeros((7, 2, 16), np.uint8)[..., ::2]},
            ValueError,
            "q_scale must be contig",
        ),
        ({"fp4_format": "mxfp4"}, ValueError, r"q_scale must have the shape \[7, 2, 4\]"),
        ({"fp4_format": "fp8"}, ValueError, "fp4_format must be"),
        ({"scale_layout": "mma"}, ValueError, "scale_layout must be"),
        ({"cu_seqlens_q": np.array([0, 5, 7])}, TypeError, "cu_seqlens_q must be int32, not int64"),
        ({"cu_seqlens_k": i32(0, 300)}, ValueError, "cu_seqlens_k must have the shape"),
        ({"cu_seqlens_k": i32(0, 300, 200)}, ValueError, "cu_seqlens_k decreases"),
        ({"kv_indices": i32(4, 0, 2, 1, 5)}, ValueError, "page 5, outside the pool"),
        ({"max_seqlen_k": 256}, ValueError, "300 keys, above the bound of 256"),
        ({"qo_offset": i32(0, 0), "causal": False}, ValueError, "qo_offset needs causal"),
    ],
)
def test_a_wrong_argument_is_named(change, kind, message):
    with pytest.raises(kind, match=message):
        Sparse().scores(**change)


def test_pages_with_a_shared_basis_load_again_and_are_traced():
    name, keys = "project:svd-shared:r4", normal(128, 4) @ normal(4, 32, seed=1)
    fitted = pd.SharedBasis.fit(keys, name)
    pages = [pd.KvPage.encode(part, name, "keys", fitted) for part in np.split(keys, 2)]
    basis = pd.SharedBasis.from_array(pages[0].basis.array())
    assert basis.array().shape == (1, 4, 32)
    loaded = [pd.KvPage.from_bytes(bytes(page), name, "keys", (64, 32), basis) for page in pages]
    np.testing.assert_array_equal(loaded[1].decode(), pages[1].decode())
    with pytest.raises(pd.Error, match="needs a basis"):
        pd.KvPage.from_bytes(bytes(pages[0]), name, "keys", (64, 32))
    with pytest.raises(pd.Error, match="must be finite"):
        pd.SharedBasis.from_array(np.full((1, 4, 32), np.inf, np.float16))

    attention, q = pd.PageAttention("cpu", timed=True), normal(1, 32, seed=2)
    expected = q @ keys.T
    np.testing.assert_allclose(attention.score(q, loaded), expected, atol=0.01 * expected.std())
    first = attention.take_trace()
    attention.score(q, loaded)
    second = attention.take_trace()
    assert [(t.cache_hits, t.cache_misses) for t in (first, second)] == [(0, 2), (2, 0)]
    once = basis.array().nbytes + 2 * len(bytes(pages[0]))
    assert first.host_to_device_bytes - second.host_to_device_bytes == once
    assert second.stages["score"].pages == 2
    assert second.stages["score"].milliseconds > 0
