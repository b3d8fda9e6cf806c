"""Bar charts of speed against a peer, as SVG. Bars start at equal speed, and their scale is logarithmic."""

import math
from html import escape

ROW, PLOT, MARGIN, LETTER = 20, 420, 48, 6.8  # In pixels.
FASTER, SLOWER = "#2166ac", "#d6604d"


def draw(title: str, bars: list[tuple[str, str]], better: str) -> str:
    """Each bar is a label and a ratio. A win points right, whether the ratios are of speeds or of times."""
    gains = [math.log2(float(ratio)) * (1 if better == "higher" else -1) for _, ratio in bars]
    low, high = min(-1, *gains), max(1, *gains)  # Half to double at least, so that a tie looks like one.
    left = round(LETTER * max(len(label) for label, _ in bars)) + 12 + MARGIN
    scale = PLOT / (high - low)
    zero, width, height = left - low * scale, left + PLOT + MARGIN, (len(bars) + 3) * ROW
    parts = [
        f'<rect width="{width}" height="{height}" fill="white"/>',
        _text(8, ROW - 4, title, 'font-weight="bold"'),
        _text(zero - 6, 2 * ROW - 4, "← slower", f'text-anchor="end" fill="{SLOWER}"'),
        _text(zero + 6, 2 * ROW - 4, "faster →", f'fill="{FASTER}"'),
    ]
    for row, ((label, ratio), gain) in enumerate(zip(bars, gains, strict=True), start=2):
        top, end = row * ROW + 4, zero + gain * scale
        side, anchor, colour = (1, "start", FASTER) if gain >= 0 else (-1, "end", SLOWER)
        box = f'x="{min(zero, end):.1f}" y="{top}" width="{abs(end - zero):.1f}" height="{ROW - 6}"'
        parts += [
            _text(left - MARGIN, top + 11, label, 'text-anchor="end"'),
            f'<rect {box} fill="{colour}"/>',
            _text(end + 5 * side, top + 11, ratio, f'text-anchor="{anchor}"'),
        ]
    parts.append(f'<path d="M{zero:.1f} {ROW + 4}V{height - ROW // 2}" stroke="#333"/>')
    size = f'width="{width}" height="{height}" viewBox="0 0 {width} {height}"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">'
    return "\n".join([opening, *parts, "</svg>\n"])


def _text(x: float, y: float, text: str, style: str) -> str:
    return f'<text x="{x:.1f}" y="{y}" {style}>{escape(text)}</text>'
