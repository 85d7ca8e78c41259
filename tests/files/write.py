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
np.save(HERE / "complex.npy", MATRIX.astype("c8"))
with (HERE / "version-2.npy").open("wb") as file:
    np.lib.format.write_array(file, np.asfortranarray(MATRIX.astype(">f4")), version=(2, 0))

# Tokens as nanoGPT writes them, and llm.c for GPT-2 and for Llama 3.
TOKENS = np.arange(10, 18)
TOKENS.astype("<u2").tofile(HERE / "bare.bin")
for name, magic, version, dtype in (("gpt2", 20240520, 1, "<u2"), ("llama3", 20240801, 7, "<u4")):
    header = np.pad([magic, version, len(TOKENS)], (0, 253)).astype("<i4")
    (HERE / f"{name}.bin").write_bytes(header.tobytes() + TOKENS.astype(dtype).tobytes())
