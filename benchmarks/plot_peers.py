"""Draws the README's chart from the 4-bit table in docs/performance.md."""

import re
from pathlib import Path

import matplotlib.pyplot as plt

DOCS = Path(__file__).parents[1] / "docs"
ROW = re.compile(r"^\| (\d+ x \d+) \| ([\d.]+) \| ([\d.]+) \(([\d.]+)\)", re.MULTILINE)


def main() -> None:
    text = (DOCS / "performance.md").read_text("utf-8")
    rows = ROW.findall(text[text.index("**4-bit**") : text.index("**8-bit**")])
    figure, axes = plt.subplots(figsize=(9, 3), layout="constrained")
    for shift, column, label in [(-0.2, 2, "nybble"), (0.2, 3, "best public kernel")]:
        shares = [100 * float(row[1]) / float(row[column]) for row in rows]
        axes.bar([index + shift for index in range(len(rows))], shares, 0.4, label=label)
    axes.axhline(100, color="black", linestyle="--", label="the memory's floor")
    axes.set_xticks(range(len(rows)), [row[0] for row in rows], fontsize=8)
    axes.set(ylabel="speed, % of the floor's", title="4-bit layers of Llama-3, one token, H100")
    figure.legend(loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(DOCS / "peers.png", dpi=100)


if __name__ == "__main__":
    main()
