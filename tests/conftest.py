"""Fixtures for the tests of the built command, the Python package and the page.

PACKDOT names the command and PACKDOT_LLAMA_CPP the folder of llama.cpp's programs. A test that
lacks a download, a module or llama.cpp skips, or fails if PACKDOT_REQUIRE_ALL=1.
"""

import json
import os
import subprocess
from pathlib import Path

import pytest
from availability import require, unavailable
from tiny_flux import TinyFlux, build_pipeline

# On a GPU, transformers would otherwise download kernels for its own models.
os.environ.setdefault("USE_HUB_KERNELS", "NO")

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


class Packdot:
    def __init__(self, path):
        self.path = path

    def __call__(self, *arguments, status=0, env=None, **options):
        """Runs the command and checks its exit status, unless `status` is None.

        `env` adds to the environment. Other options, such as `input`, go to subprocess.run.
        """
        if arguments[:1] == ("image",) and "--device" not in arguments:
            env = {"CUDA_VISIBLE_DEVICES": "", **(env or {})}  # those tests count on f32
        options = {"encoding": "utf-8", "timeout": 600, **options}
        if "input" not in options:
            options.setdefault("stdin", subprocess.DEVNULL)
        result = subprocess.run(
            [self.path, *map(str, arguments)],
            env={**os.environ, **{name: str(value) for name, value in (env or {}).items()}},
            capture_output=True,
            check=False,
            **options,
        )
        assert status is None or result.returncode == status, result.stderr
        return result

    def refusal(self, *arguments, status=1, **options):
        """Runs a command that must be refused, and returns the line that says why."""
        lines = self(*arguments, status=status, **options).stderr.splitlines()
        assert len(lines) == 1, lines
        return lines[0]


@pytest.fixture(scope="session")
def packdot():
    path = Path(os.environ.get("PACKDOT", Path(__file__).parents[1] / "build/packdot")).resolve()
    assert path.is_file(), f"{path} is not built"
    return Packdot(path)


@pytest.fixture(scope="session")
def devices(packdot):
    lines = packdot("devices").stdout.splitlines()
    return [line.split()[0] for line in lines if "unavailable" not in line]


@pytest.fixture(scope="session")
def need():
    """need("torch") gives that module."""
    return require


@pytest.fixture(scope="session")
def real_model(packdot):
    """The folder of a small real chat model, in the Hugging Face cache."""
    result = packdot("inspect", REAL_MODEL, "--json", status=None)
    if result.returncode != 0:
        unavailable(result.stderr.strip())
    return Path(json.loads(result.stdout)["path"])


@pytest.fixture(scope="session")
def llama_cpp_source():
    """The folder that has llama.cpp's converter."""
    folder = os.environ.get("PACKDOT_LLAMA_CPP_SOURCE")
    if not folder or not (Path(folder) / "convert_hf_to_gguf.py").is_file():
        unavailable("PACKDOT_LLAMA_CPP_SOURCE does not name the folder of llama.cpp's source")
    return Path(folder)


@pytest.fixture(scope="session")
def llama_cpp():
    """The folder of llama.cpp's programs."""
    folder = os.environ.get("PACKDOT_LLAMA_CPP")
    if not folder or not Path(folder).is_dir():
        unavailable("PACKDOT_LLAMA_CPP does not name the folder of llama.cpp's programs")
    return Path(folder)


@pytest.fixture(scope="session")
def flux(packdot, need, real_model, tmp_path_factory):
    """A tiny FLUX.2 klein with a real tokenizer."""
    torch = need("torch")
    pipeline = build_pipeline(torch, need("diffusers"), need("transformers"), real_model)
    return TinyFlux(packdot, torch, pipeline, tmp_path_factory.mktemp("flux"))
