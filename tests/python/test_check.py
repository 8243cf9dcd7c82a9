"""`packdot check`, and models that are larger than their GPU."""

import getpass
import re
import socket

import numpy as np
import pytest
from tiny_folder import write_folder


@pytest.fixture(scope="module")
def gpu(devices):
    for name in ("cuda:0", "webgpu:0"):
        if name in devices:
            return name
    return pytest.skip("there is no GPU")


def test_the_report_has_every_case_and_a_speed_but_nothing_private(packdot, tmp_path):
    report = packdot("check", "--device", "cpu", cwd=tmp_path, env={"HF_HUB_OFFLINE": 1}).stdout
    assert re.match(r"packdot [\d.]+ on Linux [\d.]+, \w+, with \d+ threads\ncpu", report)
    passed, cases = re.search(r"(\d+) of (\d+) op cases match", report).groups()
    assert passed == cases
    assert int(cases) > 40
    prefill, decode = re.search(r": (\d+) for a prompt .* and ([\d.]+) for", report).groups()
    assert min(float(prefill), float(decode)) > 0
    assert not {getpass.getuser(), socket.gethostname()} & set(re.findall(r"[\w.-]+", report))
    assert not re.search(r"\s/", report)
    assert not list(tmp_path.iterdir())


def test_a_gpu_passes(packdot, gpu):
    report = packdot("check", "--device", gpu, "--no-benchmark").stdout
    assert re.search(rf"{gpu}: .*\n  (\d+) of \1 op cases match[^\n]*\n$", report)


def test_a_device_that_fails_is_named_with_its_cases(packdot, devices):
    if "webgpu:0" not in devices:
        pytest.skip("there is no WebGPU device")
    result = packdot("check", "--device", "webgpu:0:bind=4,cpu", "--no-benchmark", status=1)
    assert "  FAILED attention, f16, heads of 128: " in result.stdout
    assert re.search(r"\ncpu.*\n  (\d+) of \1 op cases", result.stdout)
    assert "do not use webgpu:0:bind=4: see above" in result.stderr


def test_a_mistyped_device_is_refused_before_any_report(packdot):
    assert "unknown device 'gpu'" in packdot.refusal("check", "--device", "gpu")


def test_gpu_memory_keeps_the_rest_on_the_cpu(packdot, gpu, tmp_path):
    folder, output = write_folder(tmp_path / "model"), tmp_path / "logits.npy"

    def logits(*options):
        result = packdot("logits", folder, "--tokens", "5,6,7", "-o", output, *options)
        return result.stderr, np.load(output)

    warning, expected = logits("--device", "cpu", "--gpu-memory", 1)
    assert "does nothing on cpu" in warning
    assert logits("--device", gpu, "--gpu-memory", 1000)[0] == ""
    warning, found = logits("--device", gpu, "--gpu-memory", 30)
    assert f"the model does not fit {gpu}" in warning
    np.testing.assert_allclose(found, expected, atol=0.01)
