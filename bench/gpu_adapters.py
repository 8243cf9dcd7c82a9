#!/usr/bin/env python3
"""Times the 8B with random LoRA adapters on every product, and prints a Markdown table."""

import argparse
import json
import struct
import tempfile
from pathlib import Path

import numpy as np
from common import bench, output_of, parse_options, print_headings, print_row, run

# name: the phase, the number of adapters, and the flags of `packdot bench model`
CASES = {
    "Decode, 1 sequence": ("decode", 1, ["-p", 0, "-d", 128]),
    "Decode, 64 sequences, 1 adapter": ("decode", 1, ["-p", 0, "-d", 128, "-b", 64]),
    "Decode, 64 sequences, 8 adapters": ("decode", 8, ["-p", 0, "-d", 128, "-b", 64]),
    "Prefill of 512": ("prefill", 1, ["-p", 512, "-n", 0]),
}
MODULES = {
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
}


def write_adapter(packdot: Path, model: Path, folder: Path, rank: int) -> None:
    random = np.random.default_rng(0)
    header, data = {}, bytearray()
    for tensor in json.loads(output_of([packdot, "inspect", model, "--json"]))["tensors"]:
        parts = tensor["name"].split(".")
        if len(parts) != 4 or parts[2] not in MODULES:
            continue
        rows, cols = tensor["shape"]
        for factor, shape in {"A": (rank, cols), "B": (rows, rank)}.items():
            values = (random.standard_normal(shape, np.float32) / 100).astype("<f2").tobytes()
            module = f"base_model.model.model.layers.{parts[1]}.{MODULES[parts[2]]}"
            place = [len(data), len(data) + len(values)]
            entry = {"dtype": "F16", "shape": shape, "data_offsets": place}
            header[f"{module}.lora_{factor}.weight"] = entry
            data += values
    text = json.dumps(header).encode()
    (folder / "adapter_model.safetensors").write_bytes(struct.pack("<Q", len(text)) + text + data)
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": rank}
    (folder / "adapter_config.json").write_text(json.dumps(config))


def report(options: argparse.Namespace) -> None:
    bench(options, "linear", "--type", "f16", "-r", 1)  # refuses a missing GPU at once
    with tempfile.TemporaryDirectory() as folder:
        model = options.model or Path(folder) / "model.gguf"
        if not options.model:
            output_of([options.packdot, "synthesize", "qwen3-8b", model, "--type", "q4_k_m"])
        write_adapter(options.packdot, model, Path(folder), options.rank)
        print_headings("Case", "Base", "With adapters", "Fewer tokens/s")
        for name, (phase, count, flags) in CASES.items():
            # Each --lora is loaded apart, so the same file serves as several.
            base, adapted = (
                bench(options, "model", model, *flags, *more)[0][f"{phase}_tokens_per_second"]
                for more in ([], ["--lora", folder] * count)
            )
            print_row([name, f"{base:,.0f}", f"{adapted:,.0f}", f"{1 - adapted / base:.1%}"])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", type=Path, help="a file (default: 5 GB that it synthesizes)")
    parser.add_argument("--rank", type=int, default=16)
    run(report, parse_options(parser, "cuda"))
