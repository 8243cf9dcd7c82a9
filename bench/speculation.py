#!/usr/bin/env python3
"""Times greedy answers of a real chat model with and without speculative decoding."""

import argparse
import re
import statistics
import subprocess
from dataclasses import dataclass

from common import RunError, parse_options, print_headings, print_row, run

PROSE = """\
The lighthouse stood on a spur of granite at the mouth of the estuary, where the river met a sea \
that was seldom calm. For ninety years a keeper had climbed its stairs each evening to trim the \
wick and wind the clockwork that turned the lens. The last of them, a widow named Ellen Marsh, \
kept a diary in which she noted the weather, the passing ships and the birds that struck the glass \
on foggy nights. When the light was automated she moved to a cottage in the village, but she \
still walked out along the causeway at low tide to see that the lamp came on. Her notebooks are \
now in the county museum, where scientists use them to study how the migration of seabirds has \
changed."""

CODE = """\
def summarize(orders, tax_rate):
    totals = {}
    for order in orders:
        if order["status"] == "cancelled":
            continue
        price = order["quantity"] * order["unit_price"]
        if order["quantity"] >= 100:
            price = price * 0.95
        customer = order["customer"].strip().lower()
        totals[customer] = totals.get(customer, 0.0) + price

    lines = []
    for customer, amount in sorted(totals.items()):
        tax = round(amount * tax_rate, 2)
        lines.append(f"{customer}: {amount:.2f} plus {tax:.2f} tax")
    return lines"""

TASKS = {
    "copy": f"Repeat this text exactly, word for word.\n\n{PROSE}",
    "edit": f"```python\n{CODE}\n```\n\nRewrite this function with `totals` renamed to `sums`.",
    "prose": "Explain in a few paragraphs why the Roman Empire declined.",
    "code": "Write a Python class for a binary search tree, with insert, search and delete.",
}


@dataclass(frozen=True)
class Answer:
    text: str
    tokens_per_second: float
    accepted: str


def answer(options: argparse.Namespace, task: str, *drafts: str) -> Answer:
    command = [options.packdot, "run", options.model, "-p", TASKS[task], "-n", options.max_tokens]
    command += ["--temp", 0, "--device", options.device, "-t", options.threads, *drafts]
    result = subprocess.run([str(word) for word in command], capture_output=True, text=True)
    speed = re.search(r"answer: \d+ tokens, ([\d.]+) tokens/s", result.stderr)
    if speed is None:
        raise RunError(f"no answer was timed:\n{result.stderr.strip()}")
    accepted = re.search(r"drafts: (\d+ of \d+)", result.stderr)
    return Answer(result.stdout, float(speed[1]), accepted[1] if accepted else "0 of 0")


def report(options: argparse.Namespace) -> None:
    drafts = ("--draft", options.draft, "--draft-tokens", str(options.draft_tokens))
    print_headings("Task", "Tokens/s without", "With", "Gain", "Accepted", "Same text")
    for task in options.tasks:
        # The two take turns, so that other work on the machine slows them alike.
        rounds = [
            (answer(options, task, "--draft", "none"), answer(options, task, *drafts))
            for _ in range(options.rounds)
        ]
        without, with_drafts = (
            statistics.median(each.tokens_per_second for each in side)
            for side in zip(*rounds, strict=True)
        )
        plain, drafted = rounds[0]
        speeds = [f"{without:,.1f}", f"{with_drafts:,.1f}", f"{with_drafts / without:.2f}"]
        print_row([task, *speeds, drafted.accepted, "yes" if plain.text == drafted.text else "no"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--draft", default="auto", help="as for `packdot run`")
    parser.add_argument("--draft-tokens", type=int, default=0, help="likewise")
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("-n", "--max-tokens", type=int, default=200)
    parser.add_argument("-t", "--threads", type=int, default=0)
    parser.add_argument("-r", "--rounds", type=int, default=3, help="turns that each side takes")
    options = parse_options(parser, "auto")
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")
    run(report, options)


if __name__ == "__main__":
    main()
