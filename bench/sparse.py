#!/usr/bin/env python3
"""Measures what `--sparse K` loses, beside a shortlist of as many tokens, as a Markdown table.

The divergence is from dense attention with the same weights. A pass key is five digits, hidden in
the start of the text at evenly spaced depths and asked for at its end.
"""

import argparse
import json
import random
import tempfile
from pathlib import Path

from common import output_of, parse_options, print_headings, print_row, run

BLOCK = 128
PAGE = 64
QUESTION = "\n\nWhat is the pass key? The pass key is"
ROOM = 80  # tokens for the key, the question and the answer


def haystack(options: argparse.Namespace, folder: Path) -> list[str]:
    """The first lines of the text, as many as leave room in the context."""
    lines: list[str] = options.text.read_text(encoding="utf-8").splitlines(keepends=True)
    sample = folder / "sample.txt"
    fitting, excess = 0, min(len(lines), options.context) + 1
    while excess - fitting > 1:
        count = (fitting + excess) // 2
        sample.write_text("".join(lines[:count]), encoding="utf-8")
        tokens = output_of([options.packdot, "tokenize", options.model, "-f", sample]).split()
        if len(tokens) + ROOM <= options.context:
            fitting = count
        else:
            excess = count
    return lines[:fitting]


def write_prompts(options: argparse.Namespace, folder: Path) -> dict[Path, str]:
    """Returns each prompt's key."""
    lines = haystack(options, folder)
    draw = random.Random(1)
    prompts = {}
    for trial in range(options.keys):
        key = str(draw.randrange(10000, 100000))
        place = round(len(lines) * (trial + 0.5) / options.keys)
        needle = f"\nThe pass key is {key}. Remember it. {key} is the pass key.\n\n"
        path = folder / f"prompt{trial}.txt"
        path.write_text("".join([*lines[:place], needle, *lines[place:], QUESTION]), "utf-8")
        prompts[path] = key
    return prompts


def keys_found(flags: list[object], prompts: dict[Path, str], options: argparse.Namespace) -> str:
    command = [options.packdot, "run", options.model, "--raw", "--temp", 0, "-n", 8, *flags]
    found = sum(key in output_of([*command, "-f", path]) for path, key in prompts.items())
    return f"{found} of {len(prompts)}"


def divergence(flags: list[object], options: argparse.Namespace) -> str:
    command = [options.packdot, "eval", options.model, "--reference", options.model, *flags]
    result = json.loads(output_of([*command, "-f", options.text, "--chunks", 1, "--json"]))
    return f"{result['kl_divergence']:.3f}"


def print_table(options: argparse.Namespace, folder: Path) -> None:
    if options.type:
        # The reference of `eval` is read as it is stored.
        stored = folder / "model.gguf"
        output_of([options.packdot, "quantize", options.model, stored, "--type", options.type])
        options.model = stored
    prompts = write_prompts(options, folder)
    shared = ["-c", options.context, "--device", options.device, "-t", options.threads]
    print_headings("K", "Tokens read", "Index: KL", "Pass keys", "Shortlist: KL", "Pass keys")
    for blocks in options.blocks:
        shortlist = ["--shortlist-pages", blocks * BLOCK // PAGE]
        shortlist += ["--shortlist-sink", BLOCK, "--shortlist-recent", BLOCK - PAGE]
        cells = [str(blocks), f"{(blocks + 2) * BLOCK:,}"]
        for flags in ([*shared, "--sparse", blocks], [*shared, *shortlist]):
            cells += [divergence(flags, options), keys_found(flags, prompts, options)]
        print_row(cells)
    dense = keys_found(shared, prompts, options)
    print_row(["dense", f"{options.context:,}", "", dense, "", dense])


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("model", help="anything that packdot opens")
    add("text", type=Path, help="the text to score, and to hide the keys in")
    add("--type", help="quantise the model first, as in q8_0")
    add("-c", "--context", type=int, default=4096)
    add("-k", "--blocks", type=int, nargs="+", default=[2, 4, 8], help="the values of K")
    add("--keys", type=int, default=4, help="pass keys to try, each in a prompt of its own")
    add("-t", "--threads", type=int, default=0, help="0: every core")
    options = parse_options(parser, "cpu")
    if min(options.blocks) < 1:
        parser.error("K must be at least 1")
    return options


def report(options: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory() as folder:
        print_table(options, Path(folder))


if __name__ == "__main__":
    run(report, parse_arguments())
