"""The figures that have a target, as an SVG of bars on a logarithmic axis."""

import math
from html import escape

from benchmarks.harness.targets import TARGETS

WIDTH, TOP, LINE = 1040, 56, 20
LABELS, EVEN, DOUBLING = 600, 760, 40  # where labels end, where a tie lies, and the pixels for a factor of 2
MET, MISSED = "#2166ac", "#d6604d"


def chart(figures):
    figures = [figure for figure in figures if figure.target and figure.ours and figure.theirs]
    height = TOP + LINE * len(figures) + 10
    parts = [
        (
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}" '
            'font-family="sans-serif" font-size="12">'
        ),
        f'<rect width="{WIDTH}" height="{height}" fill="white"/>',
        _text(
            WIDTH - 10,
            18,
            "Their time or size over ours, so right is better. The black mark is the target. "
            "Blue: met. Red: missed.",
            "end",
        ),
    ]
    for power in range(-3, 7):
        x = _x(2**power)
        colour = "#ddd" if power else "#555"
        parts.append(f'<path d="M{x} {TOP - 6}V{height - 6}" stroke="{colour}"/>')
        parts.append(_text(x, TOP - 12, f"{2**power}×" if power >= 0 else f"1/{2**-power}", "middle"))
    for number, figure in enumerate(figures):
        target, y = TARGETS[figure.target], TOP + LINE * number
        end, goal = _x(figure.theirs / figure.ours), _x(figure.theirs / target.limit(figure.theirs))
        label = ", ".join(filter(None, [target.work, figure.case])) + f" / {figure.rival}"
        parts += [
            _text(LABELS, y + 12, label.replace("`", ""), "end"),
            (
                f'<rect x="{min(end, EVEN)}" y="{y + 2}" width="{max(abs(end - EVEN), 2)}" height="12" '
                f'fill="{MET if target.met(figure) else MISSED}"/>'
            ),
            f'<path d="M{goal} {y}v16" stroke="black" stroke-width="2"/>',
        ]
    return "\n".join([*parts, "</svg>\n"])


def _x(ratio):
    return round(min(max(EVEN + DOUBLING * math.log2(ratio), LABELS + 10), WIDTH - 5))


def _text(x, y, text, anchor):
    return f'<text x="{x}" y="{y}" text-anchor="{anchor}">{escape(text)}</text>'
