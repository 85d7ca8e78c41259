"""The Model class, on values worked out by hand."""

import json
import os
import signal
import tempfile
import threading
import unittest
from pathlib import Path

import numpy as np
import tpcc
from tokenizers import Tokenizer, models, pre_tokenizers
from tpcc.session import as_array

GPT = Path(__file__).parent.parent.parent / "models" / "gpt-mini.json"
SMALL = {"L": 1, "D": 32, "T": 16}
LINE = {
    "tpcc": 1,
    "dims": {"B": 2},
    "batch": "B",
    "inputs": {"x": {"shape": ["B"]}},
    "params": {"w": {"shape": [], "init": "ones"}},
    "nodes": [
        {"out": "y", "op": "mul", "in": ["x", "w"]},
        {"out": "cost", "op": "mean", "in": ["y"]},
        {"out": "top", "op": "amax", "in": ["x"]},
    ],
    "outputs": ["y"],
    "loss": "cost",
    "metrics": ["top"],
    "train": {"optimizer": "sgd", "lr": 0},
}


class Bindings(unittest.TestCase):
    def setUp(self):
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))
        self.line = self.folder / "line.json"
        self.line.write_text(json.dumps(LINE))

    def test_fit_weighs_a_short_batch_by_its_examples(self):
        for ranks in (1, 2):
            with tpcc.compile(self.line, fsdp=ranks) as model:
                history = model.fit([1, 2, 4, 8, 16], shuffle=False, validation={"x": [1, 1, 7]})
                expected = {
                    "step_loss": [1.5, 6, 16],
                    "loss": [6.2],
                    "top": [7.2],
                    "val_loss": [3],
                    "val_top": [3],
                }
                self.assertEqual(history, expected)
                with self.assertRaisesRegex(tpcc.BadInputError, "no input 'z'"):
                    model.run(z=[1])
                self.assertEqual(model.run(x=[2, 4], grads=True)["grad.w"], 3)

    def test_a_schedule_spans_a_fit_and_a_folder_opens_again(self):
        model = tpcc.compile(self.line, lr=1, schedule="linear")
        model.fit([1, 1], steps=4)
        self.assertEqual(model.read("w"), 1 - (1 + 0.75 + 0.5 + 0.25))
        model.write("w", 3)
        model.save(self.folder / "saved")
        self.assertEqual(tpcc.compile(self.folder / "saved").predict([1, 2, 3])["y"].tolist(), [3, 6, 9])

    def test_errors_become_exceptions(self):
        model = tpcc.compile(self.line)
        self.assertRaises(tpcc.DivergedError, model.step, [np.inf, 1])
        self.assertRaisesRegex(tpcc.BadInputError, "must be numbers", model.run, ["a"])
        self.assertRaisesRegex(tpcc.BadInputError, "--tf64", tpcc.compile, self.line, tf64=True)
        self.assertRaisesRegex(tpcc.BadInputError, "does not exist", tpcc.compile, "absent.json")
        model.close()
        self.assertRaisesRegex(tpcc.BadInputError, "closed", model.step, [1, 1])

    def test_a_dense_array_is_not_copied(self):
        array = np.ones((2, 3), np.float32)
        self.assertTrue(np.shares_memory(as_array("x", array), array))
        self.assertEqual(as_array("x", array.astype(">f4").T).tobytes(), array.tobytes())

    def test_text_goes_in_and_out(self):
        words = ["one", "two", "three", "four"]
        tokenizer = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}))
        tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
        (self.folder / "text").write_text("one two three four " * 100)
        model = tpcc.compile(GPT, dims=SMALL | {"V": 4}, tokenizer=tokenizer, lr=0.01)
        model.fit(self.folder / "text", steps=30)
        self.assertEqual("one two" + model.generate("one two", 3), "one two three four one")
        self.assertEqual(model.sample([[0], [0, 1, 2]], 3, stop=[3])[1].tokens.tolist(), [3])

    def test_ctrl_c_ends_a_call_and_leaves_the_model_usable(self):
        signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
        rows = np.zeros((8, 16), np.int32)
        for ranks in (1, 2):
            with tpcc.compile(GPT, dims=SMALL, fsdp=ranks) as model:
                calls = [lambda: model.fit(rows, rows, epochs=10**8)]
                calls += [lambda: model.sample([[0]] * 300_000, 15)] * (ranks == 1)
                for call in calls:
                    threading.Timer(4, os.kill, (os.getpid(), signal.SIGINT)).start()
                    self.assertRaises(KeyboardInterrupt, call)
                    self.assertIn("loss", model.step(rows, rows))
