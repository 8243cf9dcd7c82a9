"""Tensor parallelism, with two gloo processes on loopback. Each runs this file."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from availability import require

import packdot as pd

torch = require("torch")
pt = require("packdot.torch")
sharding = require("packdot.torch.distributed")
joining = require("packdot.torch._joined")
dist = torch.distributed

FORMATS = ["q4_k", "q1_0", "q4_zp", "f32"]


def mlp_results(format):
    torch.manual_seed(0)
    up, down = (
        pt.quantize_module(torch.nn.Linear(*sizes), format, force=True)
        for sizes in [(256, 768), (768, 50)]
    )
    x = torch.randn(2, 3, 256)
    step = down.packed.matrix().column_step
    rows = sharding.ShardedLinear(up, "rows", step=step)
    columns = sharding.ShardedLinear(down, "columns")
    gathered = sharding.ShardedLinear(up, "rows", step=256, gather=True)
    return {
        "whole": [down(up(x).relu()), up(x), down(up(x))],
        "sharded": [columns(rows(x).relu()), gathered(x), columns(up(x))],
        "weights": torch.from_numpy(down.packed.matrix().dequantize()),
        "shard": torch.from_numpy(columns.packed.matrix().dequantize()),
    }


def embedding_results():
    torch.manual_seed(0)
    table = pt.PackedEmbedding(pd.quantize(torch.randn(9, 64), "q8_0"), embed_scale=8.0)
    ids = torch.arange(9)
    return {"whole": table(ids), "sharded": sharding.ShardedEmbedding(table)(ids)}


def model_results(path, **options):
    hf = require("packdot.torch.transformers")
    model = hf.load_model(path, **options)
    ids = torch.tensor([pd.Tokenizer(path).encode("The capital of France is")])

    def outputs():
        tokens = model.generate(ids, cache=hf.PackedCache(model), max_new_tokens=6)
        return model(ids).logits, tokens, sum(each.nbytes for each in model.buffers())

    whole = outputs()
    sharding.shard_model(model)
    return {"whole": whole, "sharded": outputs()}


@pytest.fixture(scope="module")
def ranks(real_gguf, tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    settings = {
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
        "PYTHONPATH": os.pathsep.join(sys.path),
    }
    processes = [
        subprocess.Popen(
            [sys.executable, __file__, str(rank), folder, real_gguf], env=os.environ | settings
        )
        for rank in range(2)
    ]
    try:
        assert [process.wait(300) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    return [torch.load(folder / f"{rank}.pt") for rank in range(2)]


@pytest.mark.parametrize("format", FORMATS)
def test_an_mlp_gives_the_same_outputs_from_the_very_same_weights(ranks, format):
    first, second = (each[format] for each in ranks)
    assert torch.equal(torch.cat([first["shard"], second["shard"]], 1), first["weights"])
    torch.testing.assert_close(first["sharded"], second["sharded"], rtol=0, atol=0)
    torch.testing.assert_close(first["sharded"], first["whole"], rtol=1e-5, atol=1e-5)


def test_a_whole_model_gives_the_same_logits_from_half_the_memory(ranks):
    logits, _, nbytes = ranks[0]["model"]["whole"]
    first, second = (each["model"]["sharded"] for each in ranks)
    assert torch.equal(first[0], second[0]) and torch.equal(first[1], second[1])
    divergence = (logits.softmax(-1) * (logits.log_softmax(-1) - first[0].log_softmax(-1))).sum(-1)
    assert divergence.max() < 0.01
    np.testing.assert_allclose([first[2], second[2]], nbytes / 2, rtol=0.1)
    np.testing.assert_allclose(first[2] + second[2], nbytes, rtol=0.001)


def test_a_whole_model_gives_the_same_answer(ranks):
    """In f32, since activations in int8 magnify the order of a sum until it tips close choices."""
    logits, tokens, _ = ranks[0]["f32 model"]["whole"]
    for each in ranks:
        torch.testing.assert_close(each["f32 model"]["sharded"][0], logits, rtol=0, atol=1e-3)
        assert torch.equal(each["f32 model"]["sharded"][1], tokens)


def test_an_embedding_keeps_its_scale(ranks):
    for each in ranks:
        assert torch.equal(each["embedding"]["sharded"], each["embedding"]["whole"])


def test_joined_weights_are_refused():
    parts = [pt.PackedWeights(pd.quantize(torch.randn(4, 64), each)) for each in ("q8_0", "q4_0")]
    with pytest.raises(ValueError, match="cannot be sharded"):
        sharding.ShardedLinear(pt.PackedLinear(joining.JoinedWeights(parts)), "rows")


def test_bounds_lie_between_blocks():
    assert sharding.shard_bounds(1000, 256, 3) == [0, 256, 512, 1000]
    with pytest.raises(ValueError, match="too few for 3 ranks"):
        sharding.shard_bounds(512, 256, 3)


if __name__ == "__main__":
    rank, folder = int(sys.argv[1]), Path(sys.argv[2])
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    with torch.no_grad():
        results = {format: mlp_results(format) for format in FORMATS}
        results |= {"embedding": embedding_results(), "model": model_results(sys.argv[3])}
        results["f32 model"] = model_results(sys.argv[3], type="f32", force=True)
        torch.save(results, folder / f"{rank}.pt")
    dist.destroy_process_group()
