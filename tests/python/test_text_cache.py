"""Text caches that earlier versions wrote. tests/vectors/text_cache/README.md says how."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from tiny_flux import CONTEXT_WIDTH, SIZE

STORED = Path(__file__).parents[1] / "vectors/text_cache"
TOKENS = 12
HEADER_BYTES = 58


def pattern(*shape):
    """Values that are the same with any version of NumPy or PyTorch, as an entry's key must be."""
    return ((np.arange(np.prod(shape)) * 37 % 101 - 50) / 256).astype(np.float32).reshape(shape)


@pytest.fixture(scope="module")
def texts(flux, tmp_path_factory):
    """The arguments for a model of such values with a prompt, and with a context."""
    folder = shutil.copytree(flux.folder, tmp_path_factory.mktemp("patterned") / "model")
    for part in ("text_encoder", "transformer"):
        (file,) = (folder / part).glob("*.safetensors")
        save_file({name: pattern(*each.shape) for name, each in load_file(file).items()}, file)
    np.save(folder / "context.npy", pattern(TOKENS, CONTEXT_WIDTH))
    common = [folder, "--size", SIZE, "--device", "reference", "--json"]
    return {
        "prompt": [*common, "-p", "a fox", "--text-tokens", TOKENS],
        "context": [*common, "--context", folder / "context.npy"],
    }


def fill(packdot, arguments, cache):
    result = packdot("image", *arguments, "--only", "text", "--text-cache", cache)
    return json.loads(result.stdout)["text_source"], result.stderr


@pytest.mark.parametrize("version", ["v1", "v2"])
@pytest.mark.parametrize("kind", ["prompt", "context"])
def test_a_stored_entry_is_found_whole_and_left_alone(packdot, texts, tmp_path, version, kind):
    cache = shutil.copytree(STORED / version / kind, tmp_path / "cache")
    (entry,) = cache.iterdir()
    assert fill(packdot, texts[kind], cache)[0] == "disk"
    stop = ["--stop-after", "input_projection", "--text-cache", cache]
    text = json.loads(packdot("image", *texts[kind], *stop).stdout)["text"]
    assert np.float32(text["values"]).tobytes() == entry.read_bytes()[HEADER_BYTES:]
    assert list(cache.iterdir()) == [entry]


def test_a_damaged_entry_of_version_1_is_made_again_in_version_2(packdot, texts, tmp_path):
    cache = shutil.copytree(STORED / "v1/prompt", tmp_path / "cache")
    (entry,) = cache.iterdir()
    entry.write_bytes(entry.read_bytes()[:-4] + bytes(4))
    source, warnings = fill(packdot, texts["prompt"], cache)
    assert source == "computed" and "checksum is wrong" in warnings
    assert fill(packdot, texts["prompt"], cache)[0] == "disk"
    # The name of the new entry does not depend on there being an old one.
    entry.unlink()
    assert fill(packdot, texts["prompt"], cache)[0] == "disk"
