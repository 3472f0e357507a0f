"""Charts time against tokens from `nybble bench --csv`, one panel a shape. Needs matplotlib."""

import argparse
import csv
from itertools import groupby
from pathlib import Path

from matplotlib import pyplot

LINES = {"torch_dense_us": "cuBLAS, 16-bit weights", "nybble_us": "nybble", "floor_us": "floor"}


def read(path: Path) -> list[dict[str, str]]:
    return list(csv.DictReader(path.read_text(encoding="utf-8").splitlines()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("times", type=Path)
    parser.add_argument("chart", type=Path)
    parser.add_argument("--peers", type=Path, help="a CSV of other kernels: op,peer,n,k,m,us")
    args = parser.parse_args()
    peers = read(args.peers) if args.peers else []
    rows = read(args.times)
    shapes = groupby(rows, lambda row: f"{row['scheme']}, {row['n']} x {row['k']}")
    panels = {title: list(group) for title, group in shapes}

    figure, axes = pyplot.subplots(1, len(panels), figsize=(5 * len(panels), 3.5), squeeze=False)
    for axis, (title, panel) in zip(axes[0], panels.items(), strict=True):
        for column, label in LINES.items():
            axis.plot([int(r["m"]) for r in panel], [float(r[column]) for r in panel], label=label)
        most = max(int(r["m"]) for r in panel)
        shown = [r for r in peers if title == "{op}, {n} x {k}".format(**r) and int(r["m"]) <= most]
        for peer in sorted({r["peer"] for r in shown}):
            points = [(int(r["m"]), float(r["us"])) for r in shown if r["peer"] == peer]
            axis.plot(*zip(*points, strict=True), "o", markersize=3, label=peer)
        axis.set(title=title, xlabel="tokens", ylabel="microseconds", xlim=0, ylim=0)
    axes[0][-1].legend(loc="upper left", bbox_to_anchor=(1, 1))
    figure.savefig(args.chart, bbox_inches="tight")


if __name__ == "__main__":
    main()
