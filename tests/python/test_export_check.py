"""The comparison of an export with its original, on results worked out by hand."""

import json
import tempfile
import unittest
from pathlib import Path

import numpy as np
import tpcc
from safetensors.numpy import save_file
from tpcc.export_check import Reference, check_export, staged

MODEL = {
    "tpcc": 1,
    "dims": {"B": 8},
    "batch": "B",
    "inputs": {"x": {"shape": ["B", 2], "dtype": "f32"}},
    "params": {"w": {"shape": [2]}},
    "nodes": [{"out": "y", "op": "mul", "in": ["x", "w"]}, {"out": "loss", "op": "sum", "in": ["y"]}],
    "outputs": ["y"],
    "loss": "loss",
}
X = np.array([[1, 2], [3, 4]], np.float32)
RIGHT = {"y": np.array([[2.0, 6], [6, 12]]), "loss": np.array(26.0), "grad.w": np.array([4.0, 6])}


class Check(unittest.TestCase):
    def setUp(self):
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))
        (self.folder / "model.json").write_text(json.dumps(MODEL))
        save_file({"w": np.array([2, 3], np.float32)}, self.folder / "model.safetensors")

    def check(self, changes, **settings):
        results = RIGHT | {name: np.array(value) for name, value in changes.items()}
        check_export(self.folder, "Original", [Reference("here", {"x": X}, results, **settings)])

    def test_the_first_difference_is_named(self):
        self.check({})
        for changes, message in [
            ({"grad.w": [4.0, 7]}, r"Original here: 'grad.w' is 6 at \[1\], not 7"),
            ({"loss": 27.0, "grad.w": [4.0, 7]}, "'loss' is 26, not 27"),
            ({"loss": np.inf}, "'loss' is 26, not inf"),
            ({"y": [2.0, 6]}, r"'y' has the shape \[2, 2\], not \[2\]"),
        ]:
            with self.assertRaisesRegex(tpcc.MismatchError, message):
                self.check(changes)

    def test_cotangents_replace_the_loss(self):
        cotangents = {"y": np.array([[1, 0], [0, -1]], np.float32)}
        self.check({"grad.w": [1.0, -4]}, cotangents=cotangents)
        with self.assertRaisesRegex(tpcc.MismatchError, "grad.w"):
            self.check({}, cotangents=cotangents)

    def test_only_what_rounding_explains_is_excused(self):
        self.check({"loss": 27.0}, rounded=[{"loss": np.array(27.5)}])
        with self.assertRaisesRegex(tpcc.MismatchError, "loss"):
            self.check({"loss": 27.0}, rounded=[{"loss": np.array(27.001)}])

    def test_a_failure_leaves_the_folder_as_it_was(self):
        before = {file: file.read_bytes() for file in self.folder.iterdir()}
        for target in (self.folder, self.folder / "new" / "deep"):
            with self.assertRaises(KeyError), staged(target) as scratch:
                (scratch / "model.json").write_text("half")
                raise KeyError
        self.assertEqual({file: file.read_bytes() for file in self.folder.iterdir()}, before)
