#!/usr/bin/env python3
"""Writes the tables of the README and the manual, and the plot of quality, from results.toml.

A page asks for a table with the line `<!-- table: NAME -->`. A case is stored once, so a table that
repeats one takes it from the table that has it.
"""

import re
import tomllib
from dataclasses import dataclass, field
from decimal import Decimal
from pathlib import Path

import quality_plot
import svg

ROOT = Path(__file__).resolve().parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
MARKED_TABLE = re.compile(r"^<!-- table: (\w+) -->\n(?:\|.*\n)*", re.MULTILINE)

# Decimal keeps the digits that were written. A string stands where there is no figure.
Cell = int | Decimal | str


@dataclass
class Table:
    headings: list[str]
    rows: dict[str, list[Cell]]
    peers: list[str] = field(default_factory=list)
    lower_is_better: bool = False

    def ratio(self, ours: Cell, peer: Cell) -> str:
        if isinstance(ours, str) or isinstance(peer, str):
            return ""
        return f"{peer / ours if self.lower_is_better else ours / peer:.2f}"

    def line(self, name: str) -> list[str]:
        """A peer's figure is followed by its ratio to packdot's, which is the last before it."""
        cells = [name]
        ours: Cell = ""
        for heading, cell in zip(self.headings[1:], self.rows[name], strict=True):
            cells.append(cell if isinstance(cell, str) else f"{cell:,}")
            if heading in self.peers:
                cells.append(self.ratio(ours, cell))
            else:
                ours = cell
        return cells

    def curves(self) -> quality_plot.Lines:
        """Each further column against the first."""
        rows = self.rows.values()
        return {
            name: [(float(row[0]), float(row[i])) for row in rows]
            for i, name in enumerate(self.headings[2:], 1)
        }

    def markdown(self) -> str:
        top = [x for name in self.headings for x in [name, "Ratio"][: 1 + (name in self.peers)]]
        lines = [f"| {' | '.join(cells)} |\n" for cells in [top, *map(self.line, self.rows)]]
        lines.insert(1, f"|---|{'---:|' * (len(top) - 1)}\n")
        return "".join(lines)


def headline_h100(tables: dict[str, Table]) -> Table:
    def experts(row: str) -> list[Cell]:
        _, ours, vllm = tables["h100_experts"].rows[row]
        return [ours, "", vllm]

    def low_bit(row: str) -> list[Cell]:
        return [*tables["h100_models"].rows[row][2:4], ""]

    dense = tables["h100_workloads"].rows
    served, vllm, *_ = tables["h100_serving"].rows["Qwen3-8B"]
    rows = {
        "8B, decode": dense["Decode of 1 sequence"],
        "8B, decode of 16 sequences": dense["Decode of 16 sequences"],
        "8B, decode of 64 sequences": dense["Decode of 64 sequences"],
        "8B, prefill of 4,096 tokens": dense["Prefill of 4,096 tokens, 2,048 a pass"],
        "8B, output under a mixed load": [served, "", vllm],
        "30B-A3B, decode": experts("Decode, 1 sequence"),
        "30B-A3B, decode of 64 sequences": experts("Decode, 64 sequences"),
        "30B-A3B, prefill of 4,096 tokens": experts("Prefill of 4,096"),
        "8B in ternary Q2_0, decode": low_bit("Q2_0 (ternary)"),
        "8B in 1-bit Q1_0, decode": low_bit("Q1_0"),
    }
    return Table(["On an H100", "packdot", "llama.cpp", "vLLM"], rows)


def headline_others(tables: dict[str, Table]) -> Table:
    def pairs(table: str, row: str) -> list[Cell]:
        """Each of llama.cpp's figures, after packdot's."""
        cells = tables[table].rows[row]
        places = [i for i, name in enumerate(tables[table].headings[1:]) if name == "llama.cpp"]
        return [cell for i in places for cell in cells[i - 1 : i + 1]]

    rows = {
        "H100, WebGPU against Vulkan, 8B Q4_K_M": pairs("webgpu_models", "Q4_K_M"),
        "16 AVX-512 threads, 1.7B Q4_K_M": pairs("xeon_models", "Q4_K_M"),
    }
    for cores, cpu in {"two AVX-512 cores": "zen5", "two AVX2 cores": "zen3"}.items():
        for name in ("Q4_K_M", "Q1_0"):
            both = pairs(f"{cpu}_prefill", name) + pairs(f"{cpu}_decode", name)
            rows[f"{cores}, 1.7B {name}"] = both
    return Table(["Hardware and model", "Prefill", "llama.cpp", "Decode", "llama.cpp"], rows)


def load_tables() -> dict[str, Table]:
    text = (ROOT / "bench/results.toml").read_text("utf-8")
    stored = tomllib.loads(text, parse_float=Decimal)
    tables = {name: Table(**fields) for name, fields in stored.items()}

    depths = tables["h100_depths"].rows
    prefill, _, decode, peer, *_ = tables["h100_models"].rows["Q4_K_M"]
    depths["0"][0], depths["0"][2] = decode, prefill
    sparse = tables["h100_sparse_model"]
    sparse.rows = {"Dense": depths["130,000"], **sparse.rows}
    tables["h100_workloads"].rows["Decode of 1 sequence"][:2] = decode, peer
    batches = ["1 sequence", "16 sequences", "64 sequences"]
    for model, name, words in [("8B", "workloads", "Decode of"), ("30B-A3B", "experts", "Decode,")]:
        own = [tables[f"h100_{name}"].rows[f"{words} {batch}"][-1] for batch in batches]
        tables["h100_plugin"].rows[f"Qwen3-{model}, vLLM's own W4A16"] = own
    return {**tables, "h100": headline_h100(tables), "others": headline_others(tables)}


def rewritten(text: str, tables: dict[str, Table]) -> str:
    return MARKED_TABLE.sub(lambda at: f"<!-- table: {at[1]} -->\n{tables[at[1]].markdown()}", text)


def main() -> None:
    tables = load_tables()
    for page in PAGES:
        page.write_text(rewritten(page.read_text("utf-8"), tables), "utf-8")
    models = [tables["quality_smollm2"], tables["quality_granite"]]
    parts = quality_plot.plot({table.headings[0]: table.curves() for table in models})
    svg.write(ROOT / "docs/quantizing.svg", parts)


if __name__ == "__main__":
    main()
