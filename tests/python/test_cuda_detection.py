"""An unusable CUDA toolkit or driver gives a warning and a CPU build; and which GPUs get code."""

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


OLD = "sm_80 sm_86 sm_89 sm_90"
NEW = OLD + " sm_100 sm_120"


@pytest.mark.parametrize(
    ("gpus", "toolkit", "every", "expected"),
    [
        ("8.6", NEW, False, "86-real"),
        ("12.0 8.9 7.5 8.9", NEW, False, "120-real;89-real"),
        ("12.0", OLD, False, "90-virtual"),
        ("8.6", OLD, True, "80-real;86-real;89-real;90-real;90-virtual"),
        ("", NEW, False, "80-real;86-real;89-real;90-real;100-real;120-real;90-virtual"),
    ],
)
def test_kernels_are_compiled_for_the_local_gpus(
    pytestconfig, tmp_path, gpus, toolkit, every, expected
):
    for name, lines in [("nvidia-smi", gpus), ("nvcc", toolkit)]:
        (tmp_path / name).write_text(f"#!/bin/sh\nprintf '%s\\n' {lines}\n")
        (tmp_path / name).chmod(0o755)
    script = tmp_path / "choose.cmake"
    script.write_text(
        "cmake_minimum_required(VERSION 3.22)\n"
        f'include("{pytestconfig.rootpath}/cmake/CudaArchitectures.cmake")\n'
        'cuda_architectures(chosen)\nmessage("${chosen}")\n'
    )
    command = ["cmake", "-DCMAKE_CUDA_COMPILER=nvcc", f"-DPACKDOT_EVERY_GPU={every}", "-P", script]
    env = os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    result = subprocess.run(command, env=env, capture_output=True, text=True, check=True)
    assert result.stderr.strip() == expected
