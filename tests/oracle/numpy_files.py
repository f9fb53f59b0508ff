"""Files as NumPy writes them, for tests/data/numpy_test.cpp."""

import io
import zipfile
from pathlib import Path

import numpy as np

FIXTURES = Path(__file__).parent.parent / "fixtures"


def write() -> None:
    """Each array of numpy_forms.npz is named for its dtype, order and version, and is 0 to 5 as [2, 3], shifted."""
    with zipfile.ZipFile(FIXTURES / "numpy_forms.npz", "w", zipfile.ZIP_DEFLATED) as archive:
        for index, code in enumerate(["f8", "f4", "f2", "i8", "i4", "i2", "i1", "u8", "u4", "u2", "u1"]):
            values = np.arange(6).reshape(2, 3) + (np.iinfo(code).max // 2 + 1 if code in ("u4", "u2", "u1") else 0)
            for endian, order in (("<", "C"), (">", "F")):
                version = index % 3 + 1
                file = io.BytesIO()
                shifted = values if code[0] == "u" else values - 3
                np.lib.format.write_array(file, shifted.astype(endian + code, order=order), (version, 0))
                entry = zipfile.ZipInfo(f"{code}{endian}{order}{version}.npy")
                archive.writestr(entry, file.getvalue(), zipfile.ZIP_DEFLATED)
    arrays = {"größe": np.float32(1.5), "empty": np.zeros((0, 3)), "mask": [True, False], "objects": np.array([{}])}
    np.savez(FIXTURES / "numpy_savez.npz", **arrays)
    np.save(FIXTURES / "numpy_save.npy", np.arange(6, dtype="f4").reshape(2, 3))
