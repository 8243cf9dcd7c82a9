"""The few pieces of SVG that the plots share. A plot is 640 by 370."""

from pathlib import Path
from xml.sax.saxutils import escape


def text(x: int, y: int, anchor: str, words: str) -> str:
    return f'<text x="{x}" y="{y}" text-anchor="{anchor}">{escape(words)}</text>'


def write(path: Path, parts: list[str]) -> None:
    root = 'xmlns="http://www.w3.org/2000/svg" viewBox="0 0 640 370" width="640"'
    lines = [
        f'<svg {root} font-family="sans-serif" font-size="13">',
        '<rect width="640" height="370" fill="white"/>',
        *parts,
        "</svg>\n",
    ]
    draft = path.with_name(path.name + ".part")
    draft.write_text("\n".join(lines), encoding="utf-8")
    draft.replace(path)
