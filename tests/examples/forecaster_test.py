"""Checks that examples/forecaster.cpp follows PyTorch's losses. Usage: forecaster_test.py PROGRAM"""

import json
import math
import re
import subprocess
import sys
import tempfile
from pathlib import Path

FIXTURE = Path(__file__).resolve().parents[1] / "fixtures" / "forecaster.safetensors"


def series() -> list[tuple[float, float]]:
    """A daily cycle with a trend, and a load that follows it."""
    temperatures = [15 + 8 * math.sin(hour * math.pi / 12) + hour / 40 + math.sin(hour * hour) for hour in range(123)]
    return [
        (round(now, 3), round(300 + (past - 14) ** 2, 3))
        for now, past in zip(temperatures[3:], temperatures, strict=False)
    ]


def pytorch_losses() -> list[float]:
    content = FIXTURE.read_bytes()
    header = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])
    return json.loads(header["__metadata__"]["losses"])


def main() -> None:
    expected = pytorch_losses()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "series.csv"
        path.write_text("temperature,load\n" + "".join(f"{a},{b}\n" for a, b in series()))
        output = subprocess.check_output([sys.argv[1], path, str(len(expected)), FIXTURE], text=True)
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", output)]
    errors = [abs(ours - theirs) / theirs for ours, theirs in zip(losses, expected, strict=True)]
    print(f"{len(errors)} losses, from {losses[0]} to {losses[-1]}; the largest relative error is {max(errors):.2g}")
    if not all(error < 1e-4 for error in errors):
        sys.exit(f"PyTorch's losses are {expected}, and the program printed:\n{output}")


if __name__ == "__main__":
    main()
