#!/usr/bin/env python3
"""Times the block indexer and sparse attention on a GPU, beside cuDNN, and prints Markdown tables.

It writes a model of random weights, of 5 GB, to the temporary folder. cuDNN is timed through
PyTorch.
"""

import argparse

from common import bench, parse_options, print_row, run, start_table
from gpu_kv import report_models, time_cudnn

FORMATS = ["mxfp4", "nvfp4"]
HEADS, KV_HEADS, LENGTH = 64, 4, 131072
# Sequences, and the queries of each.
STEPS = {"Decode": (16, 1), "Prefill": (1, LENGTH)}
# The shortlist reads at most as many tokens as the index.
SPARSE = "--sparse 16"
SHORTLIST = "--shortlist-pages 32 --shortlist-sink 128 --shortlist-recent 64"


def report_scores(options: argparse.Namespace) -> None:
    results = bench(options, "indexer", "--format", ",".join(FORMATS))
    start_table("Case", *(f"{name}, {unit}" for name in FORMATS for unit in ("ms", "TFLOPS")))
    for case in dict.fromkeys(result["case"] for result in results):
        row = [case]
        for result in results:
            if result["case"] == case:
                row += [f"{result['milliseconds']:.3f}", f"{result['tflops']:.0f}"]
        print_row(row)


def report_steps(options: argparse.Namespace) -> None:
    shape = ["--heads", HEADS, "--kv-heads", KV_HEADS, "--index-key-heads", 1, "--length", LENGTH]
    columns = [f"{x}{unit}" for x in FORMATS for unit in (", µs", " ratio")]
    start_table("Step", "cuDNN, µs", *columns)
    for name, (batch, queries) in STEPS.items():
        step = [*shape, "--batch", batch, "--queries", queries, "--method", "index"]
        results = [bench(options, "sparse", *step, "--format", x)[0] for x in FORMATS]
        ours = [result["microseconds"] for result in results]
        dense = time_cudnn(batch, LENGTH, HEADS, KV_HEADS, prefill=queries > 1)
        cells = [cell for time in ours for cell in (f"{time:,.1f}", f"{dense / time:.1f}")]
        print_row([name, f"{dense:,.1f}", *cells])


def report(options: argparse.Namespace) -> None:
    report_scores(options)
    report_steps(options)
    choices = ("", SPARSE, SHORTLIST)
    report_models(options, [f"{preset} {x}".strip() for preset in options.presets for x in choices])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--presets", nargs="+", default=["f16", "compact"], help="of the model")
    add("--depths", nargs="*", type=int, default=[130000], help="of the model's cache")
    run(report, parse_options(parser, "cuda"))


if __name__ == "__main__":
    main()
