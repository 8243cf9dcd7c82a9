"""An unusable CUDA toolkit or driver gives a warning and a CPU build."""

import os
import subprocess

import pytest

GPU = 'echo "GPU 0: Some GPU   CUDA Version: 12.4"'


def nvcc(version):
    return (
        f'test "$1" = --version && echo "Cuda compilation tools, release {version}, V{version}.1"'
    )


@pytest.mark.parametrize(
    ("driver", "compiler", "cause"),
    [
        (GPU, nvcc("12.0"), "needs 12.1 or newer"),
        (GPU, nvcc("13.0"), "too old for the toolkit"),
        (GPU, nvcc("12.4"), "cannot build"),
        (GPU, "exit 127", "does not run"),
        ('echo "Driver/library version mismatch"; exit 18', nvcc("12.0"), "version mismatch"),
    ],
)
def test_the_build_goes_on_without_cuda(pytestconfig, tmp_path, driver, compiler, cause):
    for name, script in [("nvidia-smi", driver), ("nvcc", compiler)]:
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    (tmp_path / "CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.22)\nproject(probe NONE)\n"
        f'include("{pytestconfig.rootpath}/cmake/Cuda.cmake")\n'
        'message("has CUDA: ${PACKDOT_HAS_CUDA}")\n'
    )

    def configure(choice):
        env = os.environ | {
            "PATH": f"{tmp_path}:{os.environ['PATH']}",
            "CUDACXX": str(tmp_path / "nvcc"),
        }
        command = [
            "cmake",
            "-G",
            "Ninja",
            "-S",
            tmp_path,
            "-B",
            tmp_path / choice,
            f"-DPACKDOT_CUDA={choice}",
        ]
        result = subprocess.run(command, env=env, capture_output=True, text=True, check=False)
        return result.returncode, " ".join(result.stderr.split())

    status, log = configure("AUTO")
    assert status == 0 and "Warning" in log and cause in log and "has CUDA: OFF" in log
    assert configure("ON")[0] != 0
