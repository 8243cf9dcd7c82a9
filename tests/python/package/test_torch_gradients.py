"""Gradients through packed weights, and eager calls that go round the dispatcher."""

import gc

import numpy as np
import pytest
from availability import require
from expected import assert_product, normal

import packdot as pd

torch = require("torch")
pt = require("packdot.torch")
borrow = require("packdot.torch._borrowed").borrow
checkpoint = require("torch.utils.checkpoint").checkpoint
TorchDispatchMode = require("torch.utils._python_dispatch").TorchDispatchMode


def randn(*shape, place, dtype=torch.float32, seed=0):
    return torch.from_numpy(normal(*shape, seed=seed)).to(place, dtype)


def host(tensor):
    return tensor.detach().float().cpu().numpy()


def layer_of(place, format="q4_k", seed=0):
    matrix = pd.quantize(normal(48, 256, seed=seed) / 16, format)
    return pt.PackedLinear(matrix, torch.nn.Parameter(torch.ones(48))).to(place)


def gradients(function, layer, x):
    x = x.clone().requires_grad_()
    y = function(x)
    return y, *torch.autograd.grad(y, (x, layer.bias), randn(*y.shape, place=x.device).to(y))


class Seen(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.ops = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.ops.append(str(func))
        return func(*args, **(kwargs or {}))

    def own(self):
        return [op.split(".")[1] for op in self.ops if op.startswith("packdot.")]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("format", ["q4_k", "w8a8", "f16"])
def test_the_gradient_is_a_product_with_the_packed_weights(place, format, dtype):
    layer, x = layer_of(place, format), randn(2, 5, 256, place=place, dtype=dtype)
    with Seen() as seen:
        y, to_x, _ = gradients(layer, layer, x)
    assert seen.own() == ["linear", "transposed_linear"]
    assert (to_x.shape, to_x.dtype) == (x.shape, dtype)
    grad = randn(*y.shape, place=place, dtype=dtype)
    weights = layer.packed.matrix().dequantize()
    assert_product(host(to_x).reshape(10, -1), host(grad).reshape(10, -1), weights.T)
    assert torch.equal(to_x, pt.transposed_linear(grad, layer.packed))


def test_every_way_to_call_gives_the_same_bits(place):
    layer, x = layer_of(place), randn(7, 256, place=place)
    memory, layout = layer.packed.memory, layer.packed.layout
    torch.compiler.reset()
    ways = {
        "operator": lambda x: torch.ops.packdot.linear(x, memory, layout, layer.bias),
        "compiled": torch.compile(layer, fullgraph=True, backend="aot_eager", dynamic=True),
        "checkpoint": lambda x: checkpoint(layer, x, use_reentrant=False),
        "autocast": torch.autocast(place, torch.bfloat16)(layer),
        "negated": lambda x: layer(torch._neg_view(-x)),
        "strided": lambda x: layer(x.T.contiguous().T),
    }
    expected = gradients(layer, layer, x)
    for name, way in ways.items():
        torch.testing.assert_close(gradients(way, layer, x), expected, rtol=0, atol=0, msg=name)
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            y = layer(x)
        assert torch.equal(y, expected[0]) and not y.requires_grad


def test_a_reentrant_checkpoint_and_a_broadcast_gradient(place):
    layer, x = layer_of(place), randn(3, 256, place=place).requires_grad_()
    checkpoint(layer, x, use_reentrant=True).sum().backward()
    assert_product(host(x.grad), np.ones((3, 48)), layer.packed.matrix().dequantize().T)


@pytest.mark.filterwarnings("ignore")
def test_gradients_may_come_in_a_batch(place):
    layer, x = layer_of(place), randn(256, place=place).requires_grad_()
    (jacobian,) = torch.autograd.grad(
        layer(x), x, torch.eye(48, device=place), is_grads_batched=True
    )
    assert_product(host(jacobian), np.eye(48), layer.packed.matrix().dequantize().T)


def test_the_gradient_has_a_gradient(place):
    layer, x = layer_of(place), randn(3, 256, place=place).requires_grad_()
    grad, again = randn(3, 48, place=place).requires_grad_(), randn(3, 256, place=place, seed=1)
    (to_x,) = torch.autograd.grad(layer(x), x, grad, create_graph=True)
    to_x.backward(again)
    assert_product(host(grad.grad), host(again), layer.packed.matrix().dequantize())


def test_weights_are_not_saved_but_must_not_change(place):
    layer, x = layer_of(place), randn(3, 256, place=place).requires_grad_()
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda each: each):
        y = layer(x)
    assert saved == []
    layer.packed.memory.zero_()
    with pytest.raises(RuntimeError, match="overwritten"):
        y.sum().backward()


def test_a_plain_call_names_a_wrong_argument(place):
    w, x = layer_of(place).packed, randn(3, 256, place=place)
    for wrong in (x[:, 1:], x[0, 0]):
        with pytest.raises(ValueError, match=r"x must have the shape \[..., 256\]"):
            pt.linear(wrong, w)
    with pytest.raises(ValueError, match=r"bias must have the shape \[48\]"):
        pt.linear(x, w, x[0])
    with pytest.raises(TypeError, match="x must be .* not torch.float64"):
        pt.linear(x.double(), w)
    with pytest.raises(ValueError, match=f"x must be on {place}.*, not on meta"):
        borrow(w.memory, w.layout).transposed.run(torch.empty(48, device="meta"))
    with pytest.raises(pd.Error, match="x is missing"):
        pt.linear(torch._efficientzerotensor(3, 256, device=place), w)
    with pytest.raises(ValueError, match="activation needs swiglu"):
        pt.linear(x, w, activation="clamped")


def test_the_transposed_operator_passes_opcheck_and_names_a_wrong_shape(place):
    w, x = layer_of(place).packed, randn(2, 3, 48, place=place).requires_grad_()
    torch.library.opcheck(torch.ops.packdot.transposed_linear.default, (x, w.memory, w.layout))
    assert pt.transposed_linear(x[:0], w).shape == (0, 3, 256)
    with pytest.raises(ValueError, match=r"x must have the shape \[..., 48\]"):
        pt.transposed_linear(x.mT, w)


def test_a_plain_call_goes_round_the_dispatcher(place, monkeypatch):
    layer, x = layer_of(place), randn(3, 256, place=place)
    expected = gradients(layer, layer, x)
    for name in ("linear", "transposed_linear"):
        monkeypatch.setattr(getattr(torch.ops.packdot, name), "default", None)
    torch.testing.assert_close(gradients(layer, layer, x), expected, rtol=0, atol=0)
    with torch.inference_mode():
        assert torch.equal(layer(x.clone()), expected[0])


@pytest.mark.filterwarnings("ignore")
def test_whatever_watches_sees_the_operator(place):
    layer, x = layer_of(place).requires_grad_(False), randn(3, 256, place=place)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        layer(x)
    assert "packdot::linear" in {event.name for event in profile.events()}
    assert "packdot.linear" in torch.export.export(layer, (x,)).graph_module.code
    with torch._subclasses.FakeTensorMode(allow_non_fake_inputs=True) as mode:
        fake = mode.from_tensor(x)
    assert layer(fake).shape == (3, 48)
    assert torch.equal(torch.vmap(layer)(x), torch.stack([layer(row) for row in x]))

    class Marked(torch.Tensor):
        pass

    assert type(layer(x.as_subclass(Marked))) is Marked
    assert layer.to("meta")(x.to("meta")).shape == (3, 48)


def test_calls_follow_new_weights_and_keep_no_old_ones(place):
    layer, x = layer_of(place), randn(3, 256, place=place)
    with torch.no_grad():
        layer(x)
        # Q4_0 has the size of Q4_K, and may well get its address.
        for seed, format in enumerate(["q4_k", "q4_0", "q4_k", "q4_0"], start=1):
            old = torch.multiprocessing.reductions.StorageWeakRef(
                layer.packed.memory.untyped_storage()
            )
            del layer
            gc.collect()
            assert old.expired()
            layer = layer_of(place, format, seed)
            assert_product(host(layer(x)), host(x), layer.packed.matrix().dequantize(), 1)


def test_a_captured_backward_pass_follows_its_inputs(gpu):
    layer = layer_of("cuda").requires_grad_(False)
    x, other = (randn(300, 256, place="cuda", dtype=torch.bfloat16, seed=i) for i in (0, 1))

    def step(x):
        x = x.clone().requires_grad_()
        return torch.autograd.grad(layer(x).square().sum(), x)[0]

    expected = step(other)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = step(x)
    x.copy_(other)
    graph.replay()
    assert torch.equal(result, expected)
