"""Plots of fragment layouts."""

import numpy as np
from matplotlib import pyplot
from matplotlib.axes import Axes

from tensorcore.simulator.layouts import Layout

CELL_INCHES = 0.36
MAX_LABEL_COUNT = 1024


def draw(layout: Layout, axes: Axes | None = None) -> Axes:
    """Draw the matrix, with each element coloured by its lane and labelled `lane` over `index in fragment.x`.

    A fragment of more than 1,024 elements is coloured only.
    """
    height, width = layout.shape
    holders = np.array([[layout.holders(row, column)[0] for column in range(width)] for row in range(height)])
    lanes = holders[..., 0]
    indices = holders[..., 1] * layout.rows.shape[2] + holders[..., 2]
    if axes is None:
        cell_inches = min(CELL_INCHES, 14 / max(height, width))
        _, axes = pyplot.subplots(figsize=(width * cell_inches + 1, height * cell_inches + 1), layout="constrained")
    axes.imshow(lanes % 32, cmap="turbo", alpha=0.45, vmin=0, vmax=31)
    if lanes.size <= MAX_LABEL_COUNT:
        for (row, column), lane in np.ndenumerate(lanes):
            axes.text(column, row - 0.12, str(lane), ha="center", va="center", size=8, weight="bold")
            axes.text(column, row + 0.28, f"x[{indices[row, column]}]", ha="center", va="center", size=5.5)
    axes.set_title(f"{layout.instruction} {layout.operand.upper()}, {height}×{width} {layout.format}")
    axes.set(xticks=range(0, width, max(4, width // 8)), yticks=range(0, height, max(4, height // 8)))
    return axes
