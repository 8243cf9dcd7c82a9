"""`cmake --install`, the CPack archive and FetchContent, through the C and C++ examples."""

import os
import re
import tarfile
from pathlib import Path

import pytest

SOURCE = Path(__file__).parents[2]
QUESTION = "What is the capital of France?"


@pytest.fixture(scope="module", params=["install", "archive"])
def prefix(request, run, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    if request.param == "install":
        run("cmake", "--install", SOURCE / "build", "--prefix", folder)
        return folder
    run("cpack", "--config", SOURCE / "build/CPackConfig.cmake", "-B", folder)
    (archive,) = folder.glob("packdot-*.tar.gz")
    with tarfile.open(archive) as contents:
        contents.extractall(folder / "unpacked", filter="data")
    return folder / "unpacked" / archive.name.removesuffix(".tar.gz")


def build_examples(run, examples, folder, *options):
    run("cmake", "-S", examples, "-B", folder, "-G", "Ninja", *options)
    run("cmake", "--build", folder, "--parallel", os.cpu_count())
    assert "2048 tokens" in run(folder / "attend")
    assert "unknown device 'tpu'" in run(folder / "attend", "tpu", status=1)


def test_find_package_builds_both_examples(run, examples, prefix, gguf, tmp_path):
    build_examples(run, examples, tmp_path, f"-DCMAKE_PREFIX_PATH={prefix}")
    assert "Paris" in run(tmp_path / "answer", gguf, QUESTION)
    assert "absent.gguf" in run(tmp_path / "answer", "absent.gguf", QUESTION, status=1)
    assert run(prefix / "bin/packdot", "--version").startswith("packdot 0.")


def test_pkg_config_serves_plain_c99(run, examples, prefix, gguf, tmp_path):
    (file,) = prefix.glob("**/pkgconfig/packdot.pc")
    flags = run(
        "pkg-config", "--cflags", "--libs", "packdot", env={"PKG_CONFIG_PATH": str(file.parent)}
    )
    strict = ["-std=c99", "-pedantic", "-Wall", "-Wextra", "-Werror"]
    libraries = {"LD_LIBRARY_PATH": str(file.parents[1])}
    run("cc", *strict, examples / "answer.c", *flags.split(), "-o", tmp_path / "answer")
    assert "Paris" in run(tmp_path / "answer", gguf, QUESTION, env=libraries)

    program = re.search(r"```c\n(.*?)```", (SOURCE / "docs/c.md").read_text(), re.DOTALL)[1]
    (tmp_path / "manual.c").write_text(program)
    run("cc", *strict, tmp_path / "manual.c", *flags.split(), "-o", tmp_path / "manual")
    assert run(tmp_path / "manual", env=libraries).strip() == "256"


def test_just_what_the_headers_declare_is_exported(run, prefix):
    (library,) = prefix.glob("**/libpackdot.so")
    lines = run("nm", "--dynamic", "--defined-only", "--demangle", "--format=just-symbols", library)
    names = {re.sub(r"^.* for |\[abi:\w+\]|\(.*", "", line) for line in lines.splitlines()}
    headers = "".join(path.read_text() for path in prefix.glob("include/packdot/*.h"))
    functions = set(re.findall(r"^PACKDOT_API [^;(]*?(\w+)\(", headers, re.MULTILINE))
    classes = set(re.findall(r"^(?:class|struct) PACKDOT_API (\w+)", headers, re.MULTILINE))

    assert all(name.startswith(("packdot_", "packdot::")) for name in names)
    parts = [name.removeprefix("packdot::").split("::") for name in names]
    exported = {each[0] for each in parts}
    assert functions <= exported <= functions | classes
    assert [each for each in parts if len(each) > 2] == []


def test_fetch_content_builds_the_library_from_git(run, examples, git_url, gguf, tmp_path):
    settings = [f"-DPACKDOT_GIT={git_url}", "-DCMAKE_BUILD_TYPE=Release", "-DPACKDOT_CUDA=OFF"]
    settings += [f"-DPACKDOT_WERROR={os.environ.get('PACKDOT_WERROR', 'OFF')}"]
    run("cmake", "-S", examples, "-B", tmp_path, *settings)
    # Where sources and generated files lie as in the checkout, ccache finds what that has compiled.
    fetched = tmp_path / "_deps/packdot-src"
    for folder in ["build/src", "build/_deps/packdot-build"]:
        (fetched / folder).mkdir(parents=True)
    (fetched / "build/_deps/packdot-build/src").symlink_to(fetched / "build/src")
    build_examples(
        run, examples, fetched / "build", *settings, f"-DFETCHCONTENT_SOURCE_DIR_PACKDOT={fetched}"
    )
    assert "Paris" in run(fetched / "build/answer", gguf, QUESTION)
