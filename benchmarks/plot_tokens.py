"""Charts time against tokens from `nybble bench --csv`, one panel a shape. Needs matplotlib."""

import argparse
import csv
from itertools import groupby
from pathlib import Path

from matplotlib import pyplot

LINES = {"torch_16bit_us": "cuBLAS, 16-bit weights", "nybble_us": "nybble", "floor_us": "floor"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("times", type=Path)
    parser.add_argument("chart", type=Path)
    args = parser.parse_args()
    rows = csv.DictReader(args.times.read_text(encoding="utf-8").splitlines())
    shapes = groupby(rows, lambda row: f"{row['scheme']}, {row['n']} x {row['k']}")
    panels = {title: list(group) for title, group in shapes}

    figure, axes = pyplot.subplots(1, len(panels), figsize=(5 * len(panels), 3.5), squeeze=False)
    for axis, (title, panel) in zip(axes[0], panels.items(), strict=True):
        for column, label in LINES.items():
            axis.plot([int(r["m"]) for r in panel], [float(r[column]) for r in panel], label=label)
        axis.set(title=title, xlabel="tokens", ylabel="microseconds", xlim=0, ylim=0)
        axis.legend()
    figure.savefig(args.chart, bbox_inches="tight")


if __name__ == "__main__":
    main()
