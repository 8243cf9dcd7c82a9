"""Draws the loss of quantised files against their size, with a panel for each model."""

import math

import svg

# Each line's points: megabytes, and the KL divergence.
Lines = dict[str, list[tuple[float, float]]]
COLOURS = ["#1f5fa8", "#c0392b"]
TOP, BOTTOM, WIDTH = 50, 300, 250


def panel(left: int, title: str, lines: Lines, powers: range) -> list[str]:
    sizes = sorted({size for points in lines.values() for size, _ in points})

    def x_of(size: float) -> int:
        return round(left + WIDTH * (0.1 + 0.8 * (size - sizes[0]) / (sizes[-1] - sizes[0])))

    def y_of(loss: float) -> int:
        return round(BOTTOM - (BOTTOM - TOP) * (math.log10(loss) - powers[0]) / (len(powers) - 1))

    parts = [svg.text(left + WIDTH // 2, TOP - 10, "middle", title)]
    for loss in (10.0**power for power in powers):
        parts.append(f'<path d="M{left} {y_of(loss)}h{WIDTH}" stroke="#ddd"/>')
        parts.append(svg.text(left - 6, y_of(loss) + 4, "end", f"{loss:g}"))
    parts += [svg.text(x_of(size), BOTTOM + 18, "middle", f"{size:,.0f} MB") for size in sizes]
    for colour, points in zip(COLOURS, lines.values(), strict=True):
        places = [(x_of(size), y_of(loss)) for size, loss in points]
        path = " ".join(f"{x},{y}" for x, y in places)
        parts.append(f'<polyline points="{path}" fill="none" stroke="{colour}"/>')
        parts += [f'<circle cx="{x}" cy="{y}" r="4" fill="{colour}"/>' for x, y in places]
    return parts


def plot(models: dict[str, Lines]) -> list[str]:
    losses = [loss for lines in models.values() for points in lines.values() for _, loss in points]
    powers = range(math.floor(math.log10(min(losses))), math.ceil(math.log10(max(losses))) + 1)
    parts = [svg.text(10, 16, "start", "KL divergence from the published weights")]
    for i, (title, lines) in enumerate(models.items()):
        parts += panel(55 + 315 * i, title, lines, powers)
    for i, name in enumerate(next(iter(models.values()))):
        parts.append(f'<circle cx="{240 + 140 * i}" cy="350" r="4" fill="{COLOURS[i]}"/>')
        parts.append(svg.text(250 + 140 * i, 354, "start", name))
    return parts
