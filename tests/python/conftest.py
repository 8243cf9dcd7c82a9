"""A mock hub, and the command's view of it."""

import json
import os
from pathlib import Path

import pytest
from mock_hub import REPOSITORY, MockHub
from tiny_folder import folder_files


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "home/hub"


@pytest.fixture
def hub(monkeypatch, cache):
    server = MockHub()
    server.files = folder_files()
    for name in list(os.environ):
        if name.startswith(("HF_", "HUGGING")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("HF_HOME", str(cache.parent))
    monkeypatch.setenv("HF_ENDPOINT", server.url + "/")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    yield server
    server.close()


@pytest.fixture
def locate(packdot, hub):
    def run(suffix="", **env):
        result = packdot("inspect", REPOSITORY + suffix, "--json", env=env)
        return Path(json.loads(result.stdout)["path"])

    return run


@pytest.fixture
def refusal(packdot, hub):
    def run(suffix="", **env):
        return packdot("inspect", REPOSITORY + suffix, status=1, env=env).stderr.splitlines()[-1]

    return run
