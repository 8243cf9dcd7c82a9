"""The operators: opcheck, torch.compile, streams and CUDA graphs."""

import threading
from pathlib import Path

import numpy as np
import pytest
from availability import require
from expected import assert_product, causal, mixture, normal, softmax_attention, windowed

import packdot as pd

torch = require("torch")
pt = require("packdot.torch")
safetensors = require("safetensors")

VECTORS = Path(__file__).parents[2] / "vectors/indexer"
FLOAT8 = {"nvfp4": torch.float8_e4m3fn, "mxfp4": torch.float8_e8m0fnu}


def randn(*shape, place, dtype=torch.float32, seed=0):
    return torch.from_numpy(normal(*shape, seed=seed)).to(place, dtype)


def i32(*values, place):
    return torch.tensor(values, dtype=torch.int32, device=place)


def host(tensor):
    return tensor.detach().float().cpu().numpy()


class Step:
    """Every operator once: a product, two kinds of cache, and the indexer's steps between."""

    def __init__(self, place):
        def pool(*shape, dtype):
            return torch.zeros(shape, dtype=dtype, device=place)

        self.table = pt.PackedWeights(pd.quantize(normal(50, 256), "q6_k"), device=place)
        self.w = pt.PackedWeights(pd.quantize(normal(512, 256) / 16, "q4_k"), device=place)
        self.bias, self.norm = randn(512, place=place), randn(256, place=place)
        self.router = randn(8, 128, place=place)
        self.keys, self.values = (pool(3, 1, 128, 128, dtype=torch.float16) for _ in range(2))
        pages = [
            pool(1, 1, pd.page_bytes("affine8", 128, 128), dtype=torch.uint8) for _ in range(2)
        ]
        self.packed = pd.PackedPages(*pages, "affine8", "affine8")
        self.index = pool(3, 1, 128, 64, dtype=torch.uint8), pool(3, 1, 128, 8, dtype=torch.uint8)
        self.tables = {
            name: i32(*values, place=place)
            for name, values in {
                "zero": [0],
                "exact": [[-1, 1, 2]],
                "packed": [[0, -1, -1]],
                "entries": [0, 3],
                "pages": [0, 1, 2],
            }.items()
        }

    def __call__(self, ids, slots, totals):
        t = self.tables
        qkv = pt.linear(pt.embed(ids, self.table), self.w, self.bias, norm=self.norm).view(
            -1, 4, 128
        )
        q, k, v = qkv[:, :2], qkv[:, 2:3], qkv[:, 3:]
        pt.kv_append(k, v, self.keys, self.values, slots)
        pt.kv_compress(self.keys, self.values, self.packed, t["zero"], t["zero"])
        dense, lse = pt.attention(
            q,
            self.keys,
            self.values,
            t["exact"],
            totals,
            totals[1:],
            packed=self.packed,
            packed_table=t["packed"],
            return_lse=True,
        )
        pt.index_append(k, *self.index, slots)
        codes, scales = pt.index_quantize(q)
        scales = pt.fp4_indexer_reorder_scales_for_mma_cute(
            scales, self.index[1], fp4_format="nvfp4"
        )
        batch = totals, totals, t["entries"]
        scores, valid = pt.fp4_indexer_block_scores(
            codes,
            self.index[0],
            *scales,
            *batch,
            max_seqlen_q=384,
            max_seqlen_k=384,
            kv_indices=t["pages"],
            fp4_format="nvfp4",
            causal=True,
            return_num_valid=True,
        )
        blocks = pt.top_blocks(scores, 3, num_valid=valid, force_end=1)
        sparse = pt.sparse_attention(
            q, self.keys, self.values, blocks, *batch, t["pages"], causal=True
        )
        return qkv, dense, lse, scores, sparse, *pt.route(sparse, self.router, 2)


def prompt(count, place, seed=0):
    ids = torch.from_numpy(np.random.default_rng(seed).integers(50, size=count)).to(place)
    return ids, i32(*range(count), place=place), i32(0, count, place=place)


def test_the_operators_compute_attention(place):
    qkv, dense, lse, _, sparse, *_ = map(host, Step(place)(*prompt(300, place)))
    expected, expected_lse = softmax_attention(
        qkv[:, :2], qkv[:, 2:3], qkv[:, 3:], causal(300, 300)
    )
    np.testing.assert_allclose(sparse, expected, rtol=2e-2, atol=2e-2)
    np.testing.assert_allclose(dense, expected, atol=0.1)
    np.testing.assert_allclose(lse, expected_lse, atol=0.1)


def test_a_window_is_an_argument_of_both_attentions(place):
    keys, values = randn(2, 1, 1, 128, 64, place=place, dtype=torch.float16)
    q, page = randn(9, 2, 64, place=place), i32(0, place=place)
    starts, totals = i32(0, 9, place=place), i32(0, 100, place=place)
    blocks, entries = page.expand(9, 1, 1).contiguous(), i32(0, 1, place=place)

    def both(q):
        batch = starts, totals, entries, page
        return (
            pt.attention(q, keys, values, page[None], starts, totals[1:], window=20),
            pt.sparse_attention(q, keys, values, blocks, *batch, causal=True, window=20),
        )

    k, v = (host(pool)[0, 0, :100, None] for pool in (keys, values))
    expected, _ = softmax_attention(host(q), k, v, windowed(9, 100, 20))
    for y in torch.compile(both, fullgraph=True, backend="aot_eager")(q):
        np.testing.assert_allclose(host(y), expected, atol=5e-3)


def test_the_operators_pass_on_activations_scales_sinks_and_masks(place):
    w = pd.quantize(normal(16, 64), "q8_0")
    weights, router = pt.PackedWeights(w, device=place), randn(4, 64, place=place)
    keys, values = randn(2, 1, 1, 128, 64, place=place, dtype=torch.float16)
    starts, blocks = i32(0, 3, place=place), i32(*[[[0]]] * 3, place=place)
    dense = i32([0], place=place), starts, i32(100, place=place)
    ragged = starts, i32(0, 100, place=place), i32(0, 1, place=place), i32(0, place=place)
    four, mask = 5 + randn(4, place=place), i32(*[[5, 0, -1, 1]] * 3, place=place)

    def results(ops, w, q):
        return (
            ops.linear(q, w, swiglu=True, activation="clamped"),
            ops.route(q, router, 2, expert_scales=four),
            ops.attention(q, keys, values, *dense, sinks=four, mask=mask),
            ops.sparse_attention(q, keys, values, blocks, *ragged, sinks=four),
        )

    q = randn(3, 4, 64, place=place)
    compiled = torch.compile(lambda q: results(pt, weights, q), fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(q), results(pd, w.to(place), q), rtol=0, atol=0)


def test_experts_take_tensors_and_the_choice_of_the_operator(place):
    gate_up, down = (pd.quantize(normal(*shape) / 8, "f16") for shape in [(256, 64), (192, 32)])
    x, router = randn(5, 64, place=place), randn(4, 64, place=place) / 8
    chosen, shares = pt.route(x, router, 2)
    best = (x @ router.T).topk(2)
    assert torch.equal(chosen, best.indices.int())
    torch.testing.assert_close(shares, best.values.softmax(-1))
    y = pd.experts(x, pd.PackedExperts(gate_up, down, 4, device=place), chosen, shares)
    gates, ups = np.split(gate_up.dequantize().reshape(4, 64, 64), 2, axis=1)
    downs = down.dequantize().reshape(4, 48, 32)
    expected = mixture(host(x), gates, ups, downs, chosen.cpu().numpy(), host(shares))
    np.testing.assert_allclose(host(y), expected, atol=5e-3)


def test_every_operator_passes_opcheck(place):
    calls = {}

    class Recorder(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            if str(func).startswith("packdot."):
                calls[func] = args, kwargs
            return func(*args, **(kwargs or {}))

    step, inputs = Step(place), prompt(200, place)
    with Recorder():
        step(*inputs)
    assert len(calls) == 12
    for op, (args, kwargs) in calls.items():
        torch.library.opcheck(op, args, kwargs)
    x, bias = randn(2, 3, 256, place=place).requires_grad_(), step.bias.requires_grad_()
    torch.library.opcheck(torch.ops.packdot.linear.default, (x, step.w.memory, step.w.layout, bias))


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_compiled_step_gives_the_same_bits(place, dynamic):
    torch.compiler.reset()
    eager, compiled = Step(place), torch.compile(Step(place), fullgraph=True, dynamic=dynamic)
    for count in (200, 290):
        inputs = prompt(count, place)
        torch.testing.assert_close(compiled(*inputs), eager(*inputs), rtol=0, atol=0)


def test_a_captured_step_follows_its_inputs(gpu):
    step, inputs = Step("cuda"), prompt(300, "cuda")
    step(*inputs)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = step(*inputs)
    inputs[0].copy_(prompt(300, "cuda", seed=1)[0])
    graph.replay()
    torch.testing.assert_close(results, Step("cuda")(*inputs), rtol=0, atol=0)


def test_a_captured_cache_serves_later_passes(gpu):
    shape = {"layers": 1, "heads": 4, "kv_heads": 2, "head_size": 64}
    captured, eager = (pd.KvCache(**shape, kv="affine4", device="cuda") for _ in range(2))
    inputs = [randn(1, heads, 64, place="cuda") for heads in (4, 2, 2)]
    captured.advance([1])
    captured.attend(0, *inputs)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = captured.attend(0, *inputs)
    captured.truncate(0, 0)
    for _ in range(140):
        for each in inputs:
            each.normal_()
        captured.advance([1])
        eager.advance([1])
        graph.replay()
        assert torch.equal(y, eager.attend(0, *inputs))


@pytest.mark.parametrize("op", ["operator", "function"])
def test_a_product_waits_for_the_current_stream(gpu, op):
    matrix = pd.quantize(randn(64, 256, place="cuda"), "q4_k")
    linear, w = (pt.linear, pt.PackedWeights(matrix)) if op == "operator" else (pd.linear, matrix)
    values = randn(40, 256, place="cuda")
    expected = linear(values, w)
    for stream in (torch.cuda.Stream(), torch.cuda.default_stream()):
        x = torch.zeros_like(values)
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            torch.cuda._sleep(100_000_000)
            x.copy_(values)
            y = linear(x, w)
            assert not stream.query()
            assert torch.equal(y, expected)


def test_a_thread_that_never_used_cuda_can_multiply(gpu):
    w = pd.quantize(randn(256, 256, place="cuda"), "q4_k")
    x = randn(300, 256, place="cuda", dtype=torch.bfloat16)
    expected = pd.linear(x, w)
    y = torch.zeros_like(expected)
    thread = threading.Thread(target=lambda: pd.linear(x, w, out=y))
    thread.start()
    thread.join()
    assert torch.equal(y, expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_tensors_go_in_and_out_of_the_plain_functions(place, dtype):
    w = pd.quantize(randn(24, 256, place=place, dtype=dtype), "q8_0")
    x = randn(3, 300, place=place, dtype=dtype).requires_grad_()[:, 8:264]
    y = pd.linear(x, w)
    assert (y.dtype, str(y.device), y.requires_grad) == (dtype, w.device, False)
    assert_product(host(y), host(x), w.dequantize())
    with pytest.raises(ValueError, match="x must be contiguous"):
        pd.linear(randn(256, 3, place=place).T, w)
    with pytest.raises(TypeError, match="bias must be .* not torch.float64"):
        pd.linear(x, w, randn(24, place=place, dtype=torch.float64))
    with pytest.raises(ValueError, match="x is negated only by a flag"):
        pd.linear(torch._neg_view(x), w)
    with pytest.raises(ValueError, match="bias"):
        pd.linear(x, w, torch.empty(24, device="meta"))


def test_an_argument_on_another_device_is_named(gpu):
    w = pd.quantize(normal(8, 64), "q8_0")
    x = randn(2, 64, place="cuda")
    with pytest.raises(ValueError, match="x must be on cpu, not on cuda:0"):
        pd.linear(x, w)
    with pytest.raises(ValueError, match="x must be a PyTorch tensor on cuda:0"):
        pd.linear(normal(2, 64), w.to("cuda"))
    with pytest.raises(ValueError, match="bias must be on cuda:0, not on cpu"):
        pt.linear(x, pt.PackedWeights(w, device="cuda"), torch.zeros(8))


def test_gradients_reach_the_input_and_the_bias(place):
    matrix = pd.quantize(normal(24, 64), "q5_0")
    w = pt.PackedWeights(matrix, device=place)
    x, bias = randn(64, 5, place=place).requires_grad_(), randn(24, place=place).requires_grad_()
    grad = randn(5, 24, place=place)
    pt.linear(x.T, w, bias).backward(grad)
    assert_product(host(x.grad.T), host(grad), matrix.dequantize().T)
    torch.testing.assert_close(bias.grad, grad.sum(0))
    with pytest.raises(RuntimeError, match="gradient only without"):
        pt.linear(x.T, w, swiglu=True).sum().backward()


def score_vectors():
    for path in sorted(VECTORS.glob("*.safetensors")):
        with safetensors.safe_open(path, "pt") as file:
            if file.metadata()["type"] == "scores":
                yield pytest.param(path, file.metadata(), id=path.stem)


@pytest.mark.parametrize(("path", "settings"), list(score_vectors()))
def test_block_scores_take_the_tensors_of_minimax_sparse_attention(need, place, path, settings):
    mapped = need("safetensors.torch").load_file(path)
    t = {name: tensor.to(place, copy=True) for name, tensor in mapped.items()}  # to align them
    format = settings["format"]
    public = [t[name].view(FLOAT8[format]) for name in ("q_scale", "k_scale")]
    views = pt.fp4_indexer_reorder_scales_for_mma_cute(*public, fp4_format=format)
    storage = [view.permute(5, 2, 4, 0, 1, 3) for view in views]
    groups = public[0].shape[-1] // 4
    assert views[1].shape == (32, 4, 1, 4, groups, t["k"].shape[0] * t["k"].shape[1])
    assert all(each.is_contiguous() and each.dtype == FLOAT8[format] for each in storage)
    for got, name in zip(storage, ("q_scale_mma", "k_scale_mma"), strict=True):
        assert torch.equal(got.view(torch.uint8), t[name])

    def scores(scales, **layout):
        return pt.fp4_indexer_block_scores(
            q_fp4=t["q"].view(torch.float4_e2m1fn_x2),
            k_fp4=t["k"],
            q_scale=scales[0],
            k_scale=scales[1],
            cu_seqlens_q=t["cu_seqlens_q"],
            cu_seqlens_k=t["cu_seqlens_k"],
            cu_page_offsets=t["cu_page_offsets"],
            max_seqlen_q=int(settings["max_seqlen_q"]),
            max_seqlen_k=int(settings["max_seqlen_k"]),
            kv_indices=t["kv_indices"],
            fp4_format=format,
            causal=settings["causal"] == "true",
            qo_offset=t.get("qo_offset"),
            **layout,
        )

    got = scores(storage)
    torch.testing.assert_close(got, t["scores"], rtol=0.01, atol=0.1)
    assert torch.equal(scores(views), got)
    assert torch.equal(scores(public, scale_layout="public"), got)
    other = FLOAT8["mxfp4" if format == "nvfp4" else "nvfp4"]
    with pytest.raises(TypeError, match="q_scale must be float8"):
        scores([each.view(other) for each in storage])


@pytest.mark.parametrize(("format", "rg"), [("mxfp4", 1), ("nvfp4", 2)])
def test_the_shapes_and_strides_of_preordered_scales(format, rg):
    sizes = {"mn": 257, "l": 5, "fp4_format": format}
    assert pt.fp4_indexer_mma_scale_storage_shape(**sizes) == (5, 3, rg, 32, 4, 4)
    assert pt.fp4_indexer_mma_scale_storage_stride(**sizes) == (1536 * rg, 512 * rg, 512, 16, 4, 1)
    public = [torch.zeros(*shape, 4 * rg, dtype=torch.uint8) for shape in [(257, 5), (1, 1, 128)]]
    view, _ = pt.fp4_indexer_reorder_scales_for_mma_cute(*public, fp4_format=format)
    assert pt.fp4_indexer_mma_scale_shape(**sizes) == view.shape
    assert pt.fp4_indexer_mma_scale_stride(**sizes) == view.stride()


@pytest.mark.parametrize("format", FLOAT8)
def test_float8_scales_compile(place, format):
    def scores(q, k, q_scale, k_scale, totals, pages):
        scales = pt.fp4_indexer_reorder_scales_for_mma_cute(q_scale, k_scale, fp4_format=format)
        return pt.fp4_indexer_block_scores(
            q,
            k,
            *scales,
            totals,
            totals,
            pages,
            max_seqlen_q=128,
            max_seqlen_k=128,
            kv_indices=pages[:1],
            fp4_format=format,
        )

    codes, scales = pt.index_quantize(randn(128, 1, 128, place=place), fp4_format=format)
    scales = scales.view(FLOAT8[format])
    inputs = (
        codes,
        codes.view(1, 1, 128, 64),
        scales,
        scales.clone().view(1, 1, 128, -1),
        i32(0, 128, place=place),
        i32(0, 1, place=place),
    )
    assert torch.equal(torch.compile(scores, fullgraph=True)(*inputs), scores(*inputs))
