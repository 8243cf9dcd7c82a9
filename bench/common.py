"""What the benchmark scripts share: running programs, the usual options, and Markdown tables."""

import argparse
import json
import os
import shlex
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any


class RunError(Exception):
    pass


def output_of(command: list[object]) -> str:
    words = [str(word) for word in command]
    try:
        result = subprocess.run(words, capture_output=True, encoding="utf-8", errors="replace")
    except OSError as error:
        sys.exit(f"cannot run {words[0]}: {error.strerror}")
    if result.returncode != 0:
        raise RunError(f"{shlex.join(words)} failed:\n{result.stderr.strip()}")
    return result.stdout


def bench(options: argparse.Namespace, *words: object) -> list[dict[str, Any]]:
    """The results of `packdot bench` on the chosen device."""
    output = output_of([options.packdot, "bench", *words, "--device", options.device, "--json"])
    return [json.loads(line) for line in output.splitlines()]


def parse_options(parser: argparse.ArgumentParser, device: str) -> argparse.Namespace:
    """Adds the options that every script has. `device` is the default."""
    built = Path(__file__).resolve().parents[1] / "build/packdot"
    parser.add_argument("--device", default=device, help="a name from `packdot devices`")
    parser.add_argument("--packdot", default=built, help="the path of the command")
    return parser.parse_args()


def parse_turn_options(parser: argparse.ArgumentParser) -> argparse.Namespace:
    """The same, for the scripts in which packdot and a peer take turns."""
    parser.add_argument("-t", "--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("-r", "--rounds", type=int, default=3, help="turns that each program takes")
    options = parse_options(parser, "cpu")
    if min(options.rounds, options.threads) < 1:
        parser.error("--rounds and --threads must be at least 1")
    return options


def run(report: Callable[[argparse.Namespace], None], options: argparse.Namespace) -> None:
    """Ends with a message, and no traceback, if a program fails or a file or package is missing."""
    try:
        report(options)
    except ModuleNotFoundError as error:
        sys.exit(f"timing the peer needs another package: {error}")
    except (RunError, OSError, UnicodeError) as error:
        sys.exit(str(error))


def print_row(cells: list[str]) -> None:
    print("|", " | ".join(cells), "|", flush=True)


def print_headings(*headings: object) -> None:
    print_row([str(heading) for heading in headings])
    print_row(["---"] + ["---:"] * (len(headings) - 1))


def start_table(*headings: object) -> None:
    """For a script that prints several."""
    print()
    print_headings(*headings)
