"""Installs packdot as its users do, outside the source tree. `make test-install` runs these.

They need the network, the build folder of `make`, and the oracles in this interpreter.
"""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

SOURCE = Path(__file__).parents[2]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="session")
def run(tmp_path_factory):
    """Runs a command in an empty folder, and returns its output."""
    folder = tmp_path_factory.mktemp("elsewhere")

    def run(*words, env=None, cwd=folder, input="", status=0):
        clean = {name: text for name, text in os.environ.items() if name != "PYTHONPATH"}
        result = subprocess.run(
            list(map(str, words)),
            cwd=cwd,
            env=clean | (env or {}),
            input=input,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            check=False,
        )
        assert result.returncode == status, result.stdout[-6000:]
        return result.stdout

    return run


@pytest.fixture(scope="session")
def examples(tmp_path_factory):
    return shutil.copytree(SOURCE / "examples", tmp_path_factory.mktemp("copy") / "examples")


@pytest.fixture(scope="session")
def git_url(run, tmp_path_factory):
    """A repository with the working tree as it is now, committed or not."""
    folder = tmp_path_factory.mktemp("repository")
    run("git", "init", "--initial-branch", "main", folder)
    git = ["git", "--git-dir", folder / ".git", "--work-tree", SOURCE]
    parts = ["cli", "cmake", "docs", "frontend", "include", "python", "scripts", "server", "src"]
    files = [
        "CHANGELOG.md",
        "CMakeLists.txt",
        "LICENSE",
        "README.md",
        "pyproject.toml",
        ".gitignore",
    ]
    run(*git, "add", *parts, *files, cwd=SOURCE)
    identity = ["-c", "user.name=packdot", "-c", "user.email=", "-c", "commit.gpgsign=false"]
    run(*git, *identity, "commit", "--no-verify", "--message", "The working tree")
    return folder.as_uri()


@pytest.fixture(scope="session")
def gguf(run, tmp_path_factory):
    path = tmp_path_factory.mktemp("model") / "model.gguf"
    run(SOURCE / "build/packdot", "quantize", MODEL, path, "--type", "q8_0")
    return path
