"""PackedLinear, the swap, and the stored form."""

import copy
import io
import json
import weakref

import numpy as np
import pytest
from availability import require
from expected import assert_product, normal

import packdot as pd

torch = require("torch")
pt = require("packdot.torch")
nn = torch.nn


def network():
    torch.manual_seed(0)
    shared = nn.Linear(96, 96)
    layers = [
        nn.Linear(256, 96),
        nn.LayerNorm(96),
        shared,
        nn.GELU(),
        shared,
        nn.Linear(96, 10, bias=False),
    ]
    return nn.Sequential(*layers, nn.Linear(10, 4)).eval()


def formats_of(module):
    return [each.packed.kind.format for each in module if isinstance(each, pt.PackedLinear)]


def distance(got, expected):
    return float(((got.float() - expected.float()).norm() / expected.float().norm()).detach())


def test_one_call_swaps_every_linear_and_frees_its_floats(place):
    module, x = network().to(place), torch.randn(5, 256, device=place)
    expected, floats = module(x).detach(), weakref.ref(module[0].weight)
    assert pt.quantize_module(module, "q6_k", skip="5") is module
    assert floats() is None
    assert formats_of(module) == ["q6_k", "q8_0", "q8_0", "f16"]
    assert module[2] is module[4] and type(module[5]) is nn.Linear and not module[0].training
    assert 0 < distance(module(x), expected) < 0.05
    torch.testing.assert_close(
        torch.compile(module, fullgraph=True)(x), module(x), rtol=0.01, atol=0.01
    )
    assert isinstance(pt.quantize_module(nn.Linear(32, 2), "q4_0"), pt.PackedLinear)


def test_the_swap_names_what_it_refuses():
    module = network()
    with pytest.raises(pd.Error, match="unknown type 'int4'"):
        pt.quantize_module(module, "int4")
    with pytest.raises(ValueError, match="'head', which matches no"):
        pt.quantize_module(module, "q4_0", skip=["head"])
    module[5].weight.data[0, 0] = float("nan")
    with pytest.raises(pd.Error, match="^5: .*not finite"):
        pt.quantize_module(module, "q4_0")


def test_code_that_reads_the_weight_still_works(place):
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(64, 4, 128, batch_first=True).eval().to(place)
    x = torch.randn(2, 5, 64, device=place)
    with torch.no_grad():
        expected = layer(x)
        assert distance(pt.quantize_module(layer, "q8_0")(x), expected) < 0.02
    linear = layer.linear1
    weight = linear.weight
    assert (weight.shape, weight.dtype, weight.device) == ((128, 64), torch.float32, x.device)
    assert torch.equal(nn.functional.linear(x, weight, linear.bias), linear(x))
    with pytest.warns(UserWarning, match="dequantises"):
        np.testing.assert_allclose(
            (weight * 1).cpu(), linear.packed.matrix().dequantize(), rtol=2**-7
        )
    with pytest.raises(RuntimeError, match="cannot be changed"):
        weight.data.zero_()
    with pytest.raises(RuntimeError, match="cannot be changed"):
        weight.data = torch.zeros(128, 64, device=place)
    compiled = torch.compile(lambda x: linear(x.to(linear.weight.dtype)), fullgraph=True)
    assert torch.equal(compiled(x), linear(x))


@pytest.mark.parametrize("format", ["q4_k", "q1_0", "q4_zp", "w8a8", "bf16"])
def test_a_state_dict_does_not_depend_on_the_back_end(place, format, need, tmp_path):
    matrix = pd.quantize(normal(20, 256), format)
    layer = pt.PackedLinear(matrix.to("reference"), torch.ones(20)).to(place, torch.bfloat16)
    state = layer.state_dict()
    assert json.loads(bytes(state["packed.header"].tolist())) == {
        "version": 1,
        **matrix.type._asdict(),
    }
    arrays = (f"packed.{name}" for name in matrix.arrays())
    assert set(state) == {"weight", "bias", "packed.header", *arrays}
    for name, array in matrix.arrays().items():
        np.testing.assert_array_equal(state[f"packed.{name}"], array)

    files = need("safetensors.torch")
    files.save_file(state, tmp_path / "layer.safetensors")
    other = pt.quantize_module(nn.Linear(256, 20), "q8_0")
    other.load_state_dict(files.load_file(tmp_path / "layer.safetensors"))
    np.testing.assert_array_equal(other.packed.matrix().dequantize(), matrix.dequantize())
    x = torch.randn(3, 256, dtype=torch.bfloat16)
    assert_product(layer(x.to(place)).detach().float().cpu(), x.float(), matrix.dequantize(), 1)


def test_version_1_stays_readable():
    header = (
        b'{"version": 1, "format": "q8_0", "rows": 1, "cols": 32, "group": 0, '
        b'"scale_type": "f16", "zero_type": "u8", "multiplier": 2.0}'
    )
    data = np.float16(0.25).tobytes() + bytes(range(32))
    state = {
        f"packed.{name}": torch.tensor(list(raw), dtype=torch.uint8)
        for name, raw in [("header", header), ("data", data)]
    }
    layer = pt.load_state_dict(nn.Linear(32, 1, bias=False), state)
    np.testing.assert_array_equal(layer.packed.matrix().dequantize(), [np.arange(32) / 2])


def test_a_float_module_refuses_a_packed_state_dict_however_forgiving():
    state = pt.quantize_module(nn.Linear(32, 1), "q8_0").state_dict()
    with pytest.raises(RuntimeError, match="size mismatch for weight"):
        nn.Linear(32, 1).load_state_dict(state, strict=False)


def edited_header(state, **changes):
    fields = json.loads(bytes(state["packed.header"].tolist())) | changes
    return {"packed.header": torch.tensor(list(json.dumps(fields).encode()), dtype=torch.uint8)}


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda state: edited_header(state, version=2), "version 2"),
        (lambda state: edited_header(state, rows=2, cols=128), r"the shape is \[2, 128\]"),
        (lambda state: edited_header(state, rows="4"), "fields of a MatrixType"),
        (lambda state: edited_header(state, rows=2**70), "too large"),
        (lambda state: {"packed.header": state["packed.header"][:9]}, "no JSON"),
        (lambda state: {"packed.data": state["packed.data"][:-1]}, "needs 144 bytes"),
        (lambda state: {"packed.data": state["packed.data"].half()}, "data must be uint8"),
        (lambda state: {"packed.other": state["packed.data"]}, "Unexpected key"),
    ],
)
def test_a_damaged_state_dict_is_refused(edit, message):
    layer = pt.quantize_module(nn.Linear(64, 4), "q4_0")
    state = layer.state_dict()
    with pytest.raises(RuntimeError, match=message):
        layer.load_state_dict(state | edit(state))


@pytest.mark.parametrize("skeleton", ["cpu", "meta"])
def test_a_float_module_takes_a_packed_state_dict(skeleton):
    packed, x = pt.quantize_module(network(), "q4_k", skip="6"), torch.randn(3, 256)
    with torch.device(skeleton):
        fresh = network()
    assert torch.equal(pt.load_state_dict(fresh, packed.state_dict())(x), packed(x))
    assert formats_of(fresh) == formats_of(packed)


def test_copies_and_pickles_hold_the_stored_form(place):
    module, x = pt.quantize_module(network(), "q4_k").to(place), torch.randn(3, 256, device=place)
    assert torch.equal(copy.deepcopy(module)(x), module(x))
    file = io.BytesIO()
    torch.save(module, file)
    assert b"in packdot" not in file.getvalue()
    file.seek(0)
    loaded = torch.load(file, map_location="cpu", weights_only=False)
    assert torch.equal(loaded(x.cpu()), module.cpu()(x.cpu()))


def test_an_exported_program_keeps_its_weights():
    module, x = pt.quantize_module(network(), "q4_k"), torch.randn(3, 256)
    file = io.BytesIO()
    torch.export.save(torch.export.export(module, (x,)), file)
    file.seek(0)
    assert torch.equal(torch.export.load(file).module()(x), module(x))


def test_weights_that_are_absent_or_laid_out_for_another_device_are_refused():
    layer, x = pt.quantize_module(nn.Linear(64, 4), "q4_0"), torch.randn(1, 64)
    foreign = layer.packed.layout.replace("cpu:", "other:")
    with pytest.raises(ValueError, match="laid out for other"):
        torch.ops.packdot.linear(x, layer.packed.memory, foreign)
    with pytest.raises(pd.Error, match="bytes on this device"):
        torch.ops.packdot.linear(x, layer.packed.memory[:64], layer.packed.layout)
    state, expected = layer.state_dict(), layer(x)
    assert layer.to("meta")(x.to("meta")).shape == (1, 4)
    with pytest.raises(ValueError, match="load a state_dict first"):
        layer.to_empty(device="cpu")(x)
    layer.load_state_dict(state)
    assert torch.equal(layer(x), expected)


def test_inductors_own_graphs_replay_a_module(gpu):
    module = pt.quantize_module(network().to("cuda", torch.bfloat16), "q4_k")
    compiled = torch.compile(module, fullgraph=True, mode="reduce-overhead")
    with torch.no_grad():
        for _ in range(4):
            x = torch.randn(2, 256, device="cuda", dtype=torch.bfloat16)
            assert distance(compiled(x), module(x)) < 0.02


def test_the_swap_works_on_a_diffusers_transformer(place, need):
    torch.manual_seed(0)
    sizes = {"attention_head_dim": 64, "num_attention_heads": 4, "axes_dims_rope": (16,) * 4}
    model = need("diffusers").Flux2Transformer2DModel(
        num_layers=1, num_single_layers=2, joint_attention_dim=96, guidance_embeds=False, **sizes
    )
    model = model.to(place).requires_grad_(False)
    inputs = {
        "hidden_states": torch.randn(1, 12, 128),
        "encoder_hidden_states": torch.randn(1, 5, 96),
        "timestep": torch.tensor([0.7]),
        "img_ids": torch.tensor([(0, i // 4, i % 4, 0) for i in range(12)]),
        "txt_ids": torch.tensor([(0, 0, 0, i) for i in range(5)]),
    }
    inputs = {name: tensor.to(place) for name, tensor in inputs.items()}
    dense = copy.deepcopy(model)
    pt.quantize_module(model, "q4_k")
    assert not any(type(each) is nn.Linear for each in model.modules())
    assert (model.dtype, model.device.type) == (torch.float32, place)
    for name, each in model.named_modules():
        if isinstance(each, pt.PackedLinear):
            dense.get_submodule(name).weight.copy_(
                torch.from_numpy(each.packed.matrix().dequantize())
            )
    expected = dense(**inputs).sample
    assert distance(model(**inputs).sample, expected) < 0.02
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    assert distance(compiled(**inputs).sample, expected) < 0.02
