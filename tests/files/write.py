#!/usr/bin/env python3
"""Write the NumPy files that test_files.c reads, so that NumPy and not tpcc decides their bytes."""

from pathlib import Path

import numpy as np

HERE = Path(__file__).parent
MATRIX = np.array([[1, -2, 3], [4, 5, -6]])

np.save(HERE / "f8.npy", MATRIX.astype("<f8"))
np.save(HERE / "big-endian-i2.npy", MATRIX.astype(">i2"))
np.save(HERE / "fortran-f2.npy", np.asfortranarray(MATRIX.astype("<f2")))
with (HERE / "version-3.npy").open("wb") as file:
    np.lib.format.write_array(file, MATRIX.astype("i1"), version=(3, 0))
np.savez(HERE / "stored.npz", words=np.array(["ignored"]), x=MATRIX)
np.savez_compressed(HERE / "deflated.npz", x=MATRIX.astype("f4"))
np.save(HERE / "tokens.npy", np.arange(10, 18, dtype="u2"))
