"""The wheel and `pip install`, through the Python examples and the manual's snippets."""

import re
import shlex
import sys
import sysconfig
from pathlib import Path

import pytest

SOURCE = Path(__file__).parents[2]
QUESTION = "What is the capital of France?\n"
# Every Linux that can take the wheel has these.
SYSTEM_LIBRARIES = r"(ld-linux.*|lib(c|m|dl|rt|z|resolv|pthread|gcc_s|stdc\+\+))\.so"


def environment(run, folder, package):
    run(sys.executable, "-m", "venv", folder)
    run(folder / "bin/pip", "install", package)
    return folder / "bin"


@pytest.fixture(scope="module")
def wheel(run, tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    run(SOURCE / "scripts/build-wheel", sys.prefix, folder)
    (path,) = folder.glob("*.whl")
    return path


@pytest.fixture(scope="module")
def clean(run, wheel, tmp_path_factory):
    """The programs of an environment that has only the wheel and NumPy."""
    return environment(run, tmp_path_factory.mktemp("clean"), wheel)


@pytest.fixture(scope="module")
def with_torch(run, wheel, tmp_path_factory):
    folder = tmp_path_factory.mktemp("with_torch")
    programs = environment(run, folder, wheel)
    (packages,) = folder.glob("lib/*/site-packages")
    (packages / "oracles.pth").write_text(sysconfig.get_path("purelib"))
    return programs


def snippets(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (SOURCE / page).read_text(), re.DOTALL)


def test_the_wheel_brings_its_libraries_and_its_types(run, clean):
    (package,) = clean.parent.glob("lib/*/site-packages/packdot")
    (module,) = package.glob("_core*.so")
    libraries = re.findall(r"(\S+) => (\S+)", run("ldd", module))
    foreign = [name for name, path in libraries if not path.startswith(str(clean.parent))]
    assert [name for name in foreign if not re.match(SYSTEM_LIBRARIES, name)] == []
    assert not any("torch" in name or "cuda" in name for name, _ in libraries)
    assert run("nm", "--dynamic", "--defined-only", module).count(" T ") == 1
    assert (package / "py.typed").exists() and (package / "_core.pyi").exists()


def test_the_wheel_runs_in_a_clean_environment(run, clean, examples):
    assert "Paris" in run(clean / "python", examples / "chat.py", input=QUESTION)
    assert "No module named 'torch'" in run(
        clean / "python", "-c", "import packdot.torch", status=1
    )
    assert run(clean / "packdot", "nonsense", status=2).count("\n") == 1
    versions = (
        "import packdot, importlib.metadata as m; print(packdot.__version__, m.version('packdot'))"
    )
    assert len(set(run(clean / "python", "-c", versions).split())) == 1


@pytest.mark.parametrize("order", ["packdot, torch", "torch, packdot"])
def test_pytorch_and_the_wheel_share_their_threads(run, with_torch, order):
    maps = run(
        with_torch / "python", "-c", f"import {order}; print(open('/proc/self/maps').read())"
    )
    assert len(set(re.findall(r"\S*libgomp\S*", maps))) == 1


def test_the_pytorch_example(run, with_torch, examples):
    printed = run(with_torch / "python", examples / "packed_mlp.py")
    assert 0 < float(re.search(r"relative error: (\S+)", printed)[1]) < 0.05


def test_the_readmes_snippets(run, clean, with_torch, tmp_path):
    lines = "".join(snippets("README.md", "sh")).splitlines()
    commands = [shlex.split(line)[1:] for line in lines if line.startswith("build/packdot")]
    programs = snippets("README.md", "python")
    assert commands and programs
    for words in commands:
        run(clean / "packdot", *words, cwd=tmp_path)
    for program in programs:
        run((with_torch if "torch" in program else clean) / "python", "-c", program, cwd=tmp_path)


@pytest.mark.parametrize(
    "page", ["python.md", "engine.md", "pytorch.md", "transformers.md", "fine-tuning.md"]
)
def test_the_manuals_snippets(run, clean, with_torch, gguf, page, tmp_path):
    """A page's snippets are one program. Those that need what CI lacks are marked `py`."""
    (tmp_path / "model.gguf").symlink_to(gguf)
    program = "\n".join(snippets(f"docs/{page}", "python"))
    assert program
    run((with_torch if "torch" in program else clean) / "python", "-c", program, cwd=tmp_path)


def test_pip_installs_from_git(run, git_url, gguf, tmp_path):
    programs = environment(run, tmp_path, f"git+{git_url}")
    assert "Paris" in run(programs / "packdot", "run", gguf, "-p", QUESTION, "--temp", 0)
    product = "import numpy, packdot as p; x = numpy.ones((1, 32), 'f'); "
    product += "print(p.linear(x, p.quantize(x, 'q4_0')))"
    assert float(run(programs / "python", "-c", product).strip("[]\n")) == pytest.approx(32)
