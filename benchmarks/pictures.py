"""Run the README's examples: print their output, and draw their pictures anew."""

import re
from pathlib import Path

import matplotlib.pyplot as plt

ROOT = Path(__file__).parents[1]


def run():
    text, names = (ROOT / "README.md").read_text("utf-8"), {}
    blocks = re.findall(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE)
    for block, picture in zip(blocks, re.findall(r"!\[.*\]\((.*)\)", text), strict=True):
        exec(block, names)
        plt.savefig(ROOT / picture, dpi=90)
        print()


if __name__ == "__main__":
    run()
