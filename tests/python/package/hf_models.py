"""What the tests of transformers' models share."""

import numpy as np
from availability import require

torch = require("torch")
transformers = require("transformers")
pt = require("packdot.torch")


def from_pretrained(folder, place="cpu", **options):
    return transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, device_map=place, **options
    )


def logits(model, tokens, **options):
    with torch.no_grad():
        return model(torch.tensor([tokens], device=model.device), **options).logits[0].cpu().numpy()


def error(got, expected, share=0.9):
    """The relative error that this share of the tokens stay within.

    Rounding can tip a close choice of experts or of keys, which changes that token by far more.
    """
    return np.quantile(
        np.linalg.norm(got - expected, axis=1) / np.linalg.norm(expected, axis=1), share
    )


def assert_same(got, expected, place):
    """For weights in f32. CUDA rounds both operands of a product to f16.

    Doing just that in PyTorch gives errors of up to 0.002, and of 0.004 with DeltaNet layers.
    """
    assert error(got, expected, 1) < 1e-4 if place == "cpu" else error(got, expected) < 6e-3


def with_weights_of(packed, floats):
    """Gives a float model the very weights that its packed copy has."""

    def values(weights):
        return torch.from_numpy(weights.matrix().dequantize())

    for name, layer in packed.named_modules():
        if isinstance(layer, pt.PackedLinear):
            weight = floats.get_submodule(name).weight
            floats.get_submodule(name).weight = torch.nn.Parameter(values(layer.packed).to(weight))
        elif isinstance(layer, pt.PackedMixture):
            own = floats.get_submodule(name)
            for stack, each in [(own.gate_up_proj, layer.gate_ups), (own.down_proj, layer.downs)]:
                dense = torch.stack([values(weights) for weights in each])
                stack.data.copy_(dense.mT if own.is_transposed else dense)
    return floats
