"""Runs clang-tidy on every C++ source of a build: scripts/tidy.py BUILD_FOLDER.

Most of its time goes to the standard headers, so sources that the build compiles apart, such as the
CPU's kernels, are checked together too. Any whose private names clash go to another batch.
"""

import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


@dataclass(frozen=True)
class Setting:
    """What sources must share to be checked together."""

    directory: str
    folder: Path
    flags: tuple[str, ...]


def batches_of(build: Path) -> dict[Setting, list[str]]:
    batches = defaultdict(list)
    for entry in json.loads((build / "compile_commands.json").read_text()):
        source = Path(entry["file"])
        if source.suffix in (".cpp", ".cxx") and "nanobind" not in str(source):
            words = shlex.split(entry["command"])
            flags = tuple(words[1 : words.index("-o")])
            batches[Setting(entry["directory"], source.parent, flags)].append(str(source))
    return batches


def tidy(setting: Setting, sources: list[str]) -> subprocess.CompletedProcess[str]:
    with tempfile.NamedTemporaryFile("w", suffix=".cpp") as joined:
        joined.writelines(f'#include "{source}"\n' for source in sources)
        joined.flush()
        options = ["--quiet", f"--config-file={ROOT / '.clang-tidy'}"]
        command = ["clang-tidy", *options, joined.name, "--", *setting.flags, "-ferror-limit=0"]
        return subprocess.run(
            command, cwd=setting.directory, capture_output=True, text=True, check=False
        )


def findings(setting: Setting, sources: list[str]) -> str:
    result = tidy(setting, sources)
    if result.returncode == 0:
        return ""
    if len(sources) == 1:
        return result.stdout or result.stderr
    # A fault of one source shows again once that is alone.
    named = set(re.findall(r"^(.+?):\d+:\d+: error:", result.stdout, re.MULTILINE))
    later = [source for source in sources[1:] if source in named] or sources[len(sources) // 2 :]
    rest = [source for source in sources if source not in later]
    parts = [rest, later] if len(rest) > 2 else [rest, *([source] for source in later)]
    return "".join(findings(setting, part) for part in parts)


def main() -> int:
    batches = sorted(batches_of(Path(sys.argv[1])).items(), key=lambda batch: -len(batch[1]))
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        report = "".join(pool.map(lambda batch: findings(*batch), batches))
    print(report, end="")
    return 1 if report else 0


if __name__ == "__main__":
    sys.exit(main())
