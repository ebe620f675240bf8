"""The colors of the values of a mask."""

import colorsys

HUE_STEP = 0.381966  # the golden angle, in turns, which keeps any number of hues apart


def _make_color(index: int) -> tuple[int, ...]:
    channels = colorsys.hsv_to_rgb(0.58 + index * HUE_STEP, 0.85, 1 - index // 8 % 3 / 4)
    return tuple(round(255 * channel) for channel in channels)


PALETTE = [(0, 0, 0), *map(_make_color, range(255))]  # RGB; 0, which is no class, is black
