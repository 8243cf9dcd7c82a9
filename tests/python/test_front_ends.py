"""The command and the bindings can include only the library's public headers."""

import json
import re
import shlex
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize(
    "target", ["packdot_command", "packdot_cli", "packdot_api", "packdot_python"]
)
def test_a_private_header_is_not_found(packdot, target):
    entries = json.loads((packdot.path.parent / "compile_commands.json").read_text())
    entry = next(each for each in entries if f"/{target}.dir/" in each["command"])
    words = shlex.split(entry["command"])
    compiler = [*words[: words.index("-o")], "-E", "-x", "c++", "-"]

    def includes(header):
        source = f"#include <{header}>\n".encode()
        result = subprocess.run(compiler, input=source, cwd=entry["directory"], capture_output=True)
        return result.returncode == 0

    assert (ROOT / "src/core/math.h").is_file()
    assert includes("cstdint")
    assert not includes("core/math.h")
    assert not includes("src/core/math.h")


@pytest.mark.parametrize("folder", ["cli", "frontend", "python/bindings", "server", "web/bindings"])
def test_no_relative_path_gets_around_that(folder):
    sources = [*(ROOT / folder).glob("*.h"), *(ROOT / folder).glob("*.cpp")]
    assert sources
    for source in sources:
        for header in re.findall(r'^#\s*include\s*["<](.+)[">]', source.read_text(), re.MULTILINE):
            assert ".." not in Path(header).parts, f"{source} includes {header}"


def test_public_headers_include_only_each_other_and_the_standard_library():
    for header in (ROOT / "include/packdot").glob("*.h"):
        for name in re.findall(r"^#\s*include\s*(\S+)", header.read_text(), re.MULTILINE):
            assert re.fullmatch(r'"packdot/\w+\.h"|<\w+>|<std\w+\.h>', name), f"{header}: {name}"
