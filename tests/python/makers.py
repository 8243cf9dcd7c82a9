"""Quantises a float folder with the makers' own packages.

Each function writes a packed folder, and returns the weights as those packages decode them.
"""

import importlib
import importlib.util
import json
import shutil
import sys
import types

from availability import require


def without_init(*names):
    """Imports the last name but not the packages above it, which need an old transformers."""
    for name in names[:-1]:
        if name not in sys.modules:
            package = types.ModuleType(name)
            package.__path__ = importlib.util.find_spec(name).submodule_search_locations
            sys.modules[name] = package
    return require(names[-1])


def load(folder):
    return require("safetensors.torch").load_file(folder / "model.safetensors")


def save(source, folder, tensors, **settings):
    folder.mkdir(exist_ok=True)
    config = json.loads((source / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({**config, **settings}))
    tensors = {name: tensor.contiguous().clone() for name, tensor in tensors.items()}
    require("safetensors.torch").save_file(tensors, folder / "model.safetensors")


def pack_each(source, folder, pack, **settings):
    """`pack(stem, weight)` gives a module's tensors by their endings, and its decoded weight."""
    packed, decoded = {}, {}
    for name, weight in load(source).items():
        stem = name.removesuffix(".weight")
        if weight.ndim == 2 and stem.endswith(("_proj", "_qkv", "_z")):
            tensors, decoded[name] = pack(stem, weight)
            packed.update({f"{stem}.{ending}": each for ending, each in tensors.items()})
        else:
            packed[name] = decoded[name] = weight
    save(source, folder, packed, **settings)
    return decoded


def linear_of(weight):
    torch = require("torch")
    linear = torch.nn.Linear(weight.shape[1], weight.shape[0], bias=False, dtype=torch.float16)
    linear.weight.data = weight.half()
    return linear


def spanning(groups, bits):
    """Scales and zero points whose levels span each group, with room for rounding."""
    low, high = groups.amin(-1).clamp(max=-1e-3), groups.amax(-1).clamp(min=1e-3)
    scales = ((high - low) / (2**bits - 3)).half()
    return scales, (-low / scales).round() + 1


def gptq(source, folder, bits=4, group=32, order=None):
    """With an `order`, columns are shuffled: alike for one "input", or for each "module" apart."""
    torch = require("torch")
    layer = without_init(
        "auto_gptq", "auto_gptq.nn_modules", "auto_gptq.nn_modules.qlinear.qlinear_cuda"
    )

    def pack(stem, weight):
        rows, cols = weight.shape
        size = cols if group == -1 else group
        block, _, own = stem.rpartition(".")
        key = stem if order == "module" or own in ("o_proj", "out_proj", "down_proj") else block
        random = torch.Generator().manual_seed(sum(key.encode()) + len(key))
        columns = torch.randperm(cols, generator=random) if order else torch.arange(cols)
        scales, zeros = spanning(weight[:, columns].view(rows, -1, size), bits)
        module = layer.QuantLinear(bits, group, cols, rows, bias=True)
        module.pack(linear_of(weight), scales, zeros, (columns.argsort() // size).int())
        tensors = {name: each.clone() for name, each in module.state_dict().items()}
        return tensors, module.float()(torch.eye(cols)).T

    config = {"quant_method": "gptq", "bits": bits, "group_size": group, "desc_act": bool(order)}
    return pack_each(source, folder, pack, quantization_config=config)


def awq(source, folder, group=64):
    gemm = without_init("awq", "awq.modules", "awq.modules.linear", "awq.modules.linear.gemm")

    def pack(stem, weight):
        scales, zeros = spanning(weight.view(len(weight), -1, group), 4)
        module = gemm.WQLinear_GEMM.from_linear(
            linear_of(weight), 4, group, scales=scales.T.contiguous(), zeros=zeros.T.contiguous()
        )
        decoded = gemm.dequantize_gemm(
            module.qweight, module.qzeros, module.scales.float(), 4, group
        )
        return module.state_dict(), decoded.T

    config = {
        "quant_method": "awq",
        "bits": 4,
        "group_size": group,
        "version": "GEMM",
        "zero_point": True,
    }
    return pack_each(source, folder, pack, quantization_config=config)


def compressed(source, folder, preset, dtype="bfloat16", **changes):
    torch, tensors = require("torch"), require("compressed_tensors")
    quantization, helpers = tensors.quantization, require("compressed_tensors.quantization.utils")
    scheme = quantization.preset_name_to_scheme(preset, ["Linear"])
    scheme.weights = arguments = scheme.weights.model_copy(update=changes)
    config = {"quant_method": "compressed-tensors"}

    def pack(stem, weight):
        model = torch.nn.Sequential(linear_of(weight).to(getattr(torch, dtype)))
        module, weight = model[0], model[0].weight.data
        quantization.initialize_module_for_quantization(module, scheme)
        down, across = module.weight_scale.shape if module.weight_scale.ndim == 2 else (1, 1)
        tiles = weight.view(down, len(weight) // down, across, -1)
        overall = None
        if hasattr(module, "weight_global_scale"):
            overall = helpers.generate_gparam(weight.min(), weight.max())
            module.weight_global_scale.data = overall
        scale, zero = helpers.calculate_qparams(
            tiles.amin((1, 3)), tiles.amax((1, 3)), arguments, overall
        )
        module.weight_scale.data = scale.view(module.weight_scale.shape).to(
            module.weight_scale.dtype
        )
        if hasattr(module, "weight_zero_point"):
            module.weight_zero_point.data = zero.view(module.weight_zero_point.shape)
        compressor = tensors.ModelCompressor.from_pretrained_model(model)
        compressor.compress_model(model)
        config.update(compressor.quantization_config.model_dump(mode="json"))
        stored = {name: each.clone() for name, each in module.state_dict().items()}
        compressor.decompress_model(model)
        return stored, module.weight.data

    return pack_each(source, folder, pack, quantization_config=config)


def fp8_blocks(source, folder):
    """As transformers packs them."""
    transformers = require("transformers")
    fp8 = require("transformers.integrations.finegrained_fp8")
    config = transformers.FineGrainedFP8Config()
    quantizer = types.SimpleNamespace(quantization_config=config)

    def pack(stem, weight):
        tensors = fp8.Fp8Quantize(quantizer).convert({"w.weight": [weight]})
        codes, scales = tensors["w.weight"], tensors["w.weight_scale_inv"]
        decoded = codes.float() * scales.repeat_interleave(128, 0).repeat_interleave(128, 1)
        return {"weight": codes, "weight_scale_inv": scales}, decoded

    return pack_each(source, folder, pack, quantization_config=config.to_dict())


def modelopt(source, folder, algorithm="NVFP4", own_file=False):
    torch = require("torch")
    vars(torch.jit).setdefault("script", lambda function: function)  # which PyTorch has dropped
    packers = require("modelopt.torch.quantization.qtensor")

    def pack(stem, weight):
        if algorithm == "FP8":
            codes, scale = packers.FP8QTensor.quantize(weight)
            scales, decoded = {"weight_scale": scale}, codes.dequantize(scale=scale)
        else:
            codes, scale, overall = packers.NVFP4QTensor.quantize(weight, 16)
            scales = {"weight_scale": scale, "weight_scale_2": overall}
            decoded = codes.dequantize(scale=scale, double_scale=overall, block_sizes={-1: 16})
        return {
            "weight": codes._quantized_data,
            "input_scale": torch.tensor(0.1),
            **scales,
        }, decoded

    config = {"quant_algo": algorithm, "kv_cache_quant_algo": "FP8", "group_size": 16}
    decoded = pack_each(
        source,
        folder,
        pack,
        quantization_config=None if own_file else {**config, "quant_method": "modelopt"},
    )
    if own_file:
        (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": config}))
    return decoded


def mlx(source, folder, bits=4, group=64, dtype="bfloat16"):
    """Returns the folder that mlx-lm decodes it to, whose tensors have MLX's names and forms."""
    core, utils = require("mlx.core"), require("mlx_lm.utils")

    def write(to, model, config):
        utils.save_model(to, model)
        utils.save_config(config, to / "config.json")

    stated = json.loads((source / "config.json").read_text())
    older_names = {"rope_theta": stated.get("rope_parameters", {}).get("rope_theta")}
    if stated["model_type"] == "qwen3_moe":
        older_names["num_experts"] = stated["num_local_experts"]
    model, config = utils.load_model(source, model_config=older_names)
    if "num_experts" in older_names:
        del config["num_local_experts"]
    model.set_dtype(getattr(core, dtype))
    model, config = utils.quantize_model(model, config, group, bits)
    write(folder, model, dict(config))
    model.set_dtype(core.float32)
    config = {key: value for key, value in config.items() if "quantization" not in key}
    shutil.rmtree(decoded := folder.with_name("decoded"), ignore_errors=True)
    write(decoded, utils.dequantize_model(model), config)
    return decoded
