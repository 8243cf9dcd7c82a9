import functools

import pytest
import tiny_families
from test_logits import MODELS, save_model
from tiny_folder import write_folder


@pytest.fixture(params=["cpu", "cuda"])
def place(request, need):
    """A device of PyTorch's."""
    if request.param == "cuda" and not need("torch").cuda.is_available():
        pytest.skip("PyTorch finds no GPU")
    return request.param


@pytest.fixture
def gpu(need):
    if not need("torch").cuda.is_available():
        pytest.skip("PyTorch finds no GPU")


@pytest.fixture(scope="session")
def tiny_llama(tmp_path_factory):
    """A folder without a tokenizer."""
    return write_folder(tmp_path_factory.mktemp("tiny_llama"))


@pytest.fixture(scope="session")
def family(need, tmp_path_factory):
    """family(name) gives a tiny model's folder, some tokens, and transformers' logits for them."""

    @functools.cache
    def saved(name, **settings):
        folder = tmp_path_factory.mktemp("family") / name
        if name in MODELS:
            *kind, usual = MODELS[name]
            ids, expected = save_model(need, folder, *kind, usual | settings)
            return folder, [int(each) for each in ids.split(",")], expected
        tiny = tiny_families.save(name, folder, **settings)
        return folder, tiny.tokens, tiny.expected

    return saved


@pytest.fixture(scope="session")
def real_gguf(packdot, real_model, tmp_path_factory):
    path = tmp_path_factory.mktemp("real") / "model.gguf"
    packdot("quantize", real_model, path, "--type", "q8_0")
    return path
