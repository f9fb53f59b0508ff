"""Has Tessera read what NumPy and pandas write, and NumPy read what Tessera then writes."""

import argparse
import itertools
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import TypeAlias

import numpy as np
import pandas as pd

WIDENED = {"i1": "i4", "i2": "i4", "u2": "i4", "u4": "i8", "u8": "i8"}
CODES = ["f8", "f4", "f2", "i8", "i4", "u1", "b1", *WIDENED]
SHAPES = [(), (0,), (3, 0, 2), (5,), (2, 3, 4), (2, 1, 1, 2, 1, 1, 1, 3)]
RANDOM = np.random.default_rng(0)

Expected: TypeAlias = np.ndarray | dict[str, np.ndarray] | str  # A string is part of the error.


def random_array(code: str, shape: tuple[int, ...]) -> np.ndarray:
    if code[0] in "iu":
        limits = np.iinfo(code)
        return RANDOM.integers(limits.min, min(limits.max, 2**63 - 1), shape, dtype=code, endpoint=True)
    values = np.asarray(RANDOM.normal(size=shape))
    return np.asarray(values > 0) if code == "b1" else values.astype(code)


def write_numpy_files(folder: Path) -> dict[str, Expected]:
    expected: dict[str, Expected] = {}
    for code, shape, order, endian, version in itertools.product(CODES, SHAPES, "CF", "<>", (1, 2, 3)):
        values = random_array(code, shape)
        name = f"{len(expected)}.npy"
        with (folder / name).open("wb") as file:
            np.lib.format.write_array(file, values.astype(endian + code, order=order), (version, 0))
        expected[name] = values.astype(WIDENED.get(code, code))
    arrays = {"größe 高": random_array("f4", (300, 70)).T, "a/b.npy": random_array("i8", ()), "none": np.zeros((0, 2))}
    for save in (np.savez, np.savez_compressed):
        for name, contents in ((f"full-{save.__name__}.npz", arrays), (f"empty-{save.__name__}.npz", {})):
            save(folder / name, **contents)
            expected[name] = contents
    refused = {
        "Python objects": np.array([{}, 1]),
        "text": np.array(["a"]),
        "dates": np.array(["2020"], "M8[Y]"),
        "complex": np.array([1j]),
        "records": np.zeros(2, [("高", "f4")]),
        "too large for i64": np.array([2**63], "u8"),
        "dimensions": np.zeros((1,) * 9),
    }
    for reason, values in refused.items():
        name = f"{len(expected)}.npy"
        with (folder / name).open("wb") as file:
            np.lib.format.write_array(file, values, (3, 0))
        expected[name] = reason
    return expected


def write_tables(folder: Path) -> dict[str, Expected]:
    expected: dict[str, Expected] = {}

    def path_for(result: Expected) -> Path:
        expected[name := f"{len(expected)}.csv"] = result
        return folder / name

    values = RANDOM.normal(size=(20, 3)) * [1, 1e4, 1e-7]
    frame = pd.DataFrame(values, columns=["a", "b, c", "d;e"])
    mixed = frame.assign(day=pd.date_range("2024-01-30", periods=20, freq="7h"), note='say "x",\ny; z')
    for table, (sep, decimal), index, quoting, (encoding, end) in itertools.product(
        (frame, mixed, mixed.set_index("day"), mixed.sample(frac=1, random_state=0)),
        ((",", "."), (";", ","), ("\t", "."), ("\t", ","), (",", ","), ("|", "."), (" ", ".")),
        (False, True),
        (0, 1),
        (("utf-8", "\n"), ("utf-8-sig", "\r\n")),
    ):
        lacks_a_name = sep == " " and index and quoting == 0 and table.index.name is None
        path = path_for("name every column" if lacks_a_name else table[frame.columns].to_numpy())
        table.to_csv(
            path, sep=sep, decimal=decimal, index=index, quoting=quoting, encoding=encoding, lineterminator=end
        )
    for delimiter, header in itertools.product(" ,\t", ("", "a b c", "a,b,c", "made today\nby a script")):
        np.savetxt(path_for(values), values, delimiter=delimiter, header=header, footer="the end")
    np.savetxt(path_for(values[:, :1]), values[:, 0])
    frame["a"].to_csv(path_for(values[:, :1]), index=False)
    pd.DataFrame(values).to_csv(path_for(values))
    pd.DataFrame(values).to_csv(path_for("set .header"), index=False)
    frame.mask(frame > 1e3).to_csv(path_for("set .missing"))
    frame["a"].mask(frame["a"] > 0).to_csv(path_for("set .missing"), index=False)
    return expected


def agrees(path: Path, expected: Expected, errors: list[str]) -> bool:
    def same(actual: np.ndarray, wanted: np.ndarray) -> bool:
        return actual.dtype == wanted.dtype and np.array_equal(actual, wanted)

    if isinstance(expected, str):
        return any(f"'{path}'" in line and expected in line for line in errors)
    if not (copy := Path(f"{path}.copy")).exists():
        return False
    actual = np.load(copy)
    if isinstance(expected, dict):
        return sorted(actual) == sorted(expected) and all(same(actual[name], expected[name]) for name in expected)
    return same(actual, expected)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runner", help="the formats_runner program")
    runner = parser.parse_args().runner
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        expected = {
            folder / file: result for file, result in (write_numpy_files(folder) | write_tables(folder)).items()
        }
        output = subprocess.run([runner, "copy", *expected], check=True, stdout=subprocess.PIPE, text=True).stdout
        errors = output.splitlines()
        failed = [path for path, result in expected.items() if not agrees(path, result, errors)]
        for path in failed:
            print(f"{path.name}, which starts {path.read_bytes()[:120]!r}:", [e for e in errors if f"'{path}'" in e])
    print(f"{len(expected) - len(failed)} passed, {len(failed)} failed")
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()
