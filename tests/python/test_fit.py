"""fit and `tpcc train` are one loop."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

import numpy as np
import tpcc
from safetensors.numpy import load_file, save_file

ROOT = Path(__file__).resolve().parent.parent.parent
LLAMA = ROOT / "models" / "llama-135m.json"
DIMS = {"L": 1, "V": 256, "D": 32, "H": 2, "KV": 1, "F": 48, "T": 32, "B": 4}
FLAGS = {"seed": 5, "schedule": "cosine", "warmup": 2}
SCRIPT = f"""
import os, sys, tpcc
from safetensors.numpy import load_file
def end_at_seven(event):
    if event.after == "step" and event.step == 7 and int(sys.argv[1]):
        os.kill(os.getpid(), int(sys.argv[1]))
model = tpcc.compile({str(LLAMA)!r}, dims={DIMS}, **{FLAGS})
history = model.fit(load_file("data.safetensors"), epochs=3, folder="run", save_every=5, resume=True,
                    log="log.jsonl", callback=end_at_seven)
print(len(history["step_loss"]))
"""


class Fit(unittest.TestCase):
    def setUp(self):
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))
        random = np.random.default_rng(0)
        ids, targets = random.integers(0, 256, (2, 14, 32), np.int32)
        lengths = random.integers(3, 24, 14, np.int32)
        targets[np.arange(32) >= lengths[:, None]] = -100
        self.data = {"input_ids": ids, "targets": targets, "tpcc.lengths": lengths}
        save_file(self.data, self.folder / "data.safetensors")

    def commands_weights(self, data, *more):
        flags = [f"-D{name}={value}" for name, value in DIMS.items()]
        flags += [f"--{name}={value}" for name, value in FLAGS.items()]
        command = [ROOT / "build" / "tpcc", "train", LLAMA, "--data", data, "--epochs=3", "-o", "by-command"]
        subprocess.run([*command, "--quiet", "--overwrite", *flags, *more], cwd=self.folder, check=True)
        return load_file(self.folder / "by-command" / "model.safetensors")

    def expect_same_bits(self, read, wanted):
        for name, value in wanted.items():
            np.testing.assert_array_equal(read(name), value, name)

    def test_it_gives_the_commands_weights(self):
        text = self.folder / "notes.txt"
        text.write_bytes(b"One line,\r\nand another.\r\n" * 9)
        for data, file, ranks in (
            (self.data, "data.safetensors", 1),
            (self.folder / "data.safetensors", "data.safetensors", 1),
            (text, text, 1),
            (self.data, "data.safetensors", 2),
        ):
            with tpcc.compile(LLAMA, dims=DIMS, fsdp=ranks, **FLAGS) as model:
                model.fit(data, epochs=3)
                self.expect_same_bits(model.read, self.commands_weights(file, f"--fsdp={ranks}"))

    def run_script(self, kill_with):
        command = [sys.executable, "-c", SCRIPT, str(int(kill_with))]
        environment = os.environ | {"PYTHONPATH": str(ROOT / "python")}
        return subprocess.run(command, cwd=self.folder, env=environment, stdout=subprocess.PIPE, check=False)

    def expect_resumes(self, kill_with, steps_left):
        self.assertEqual(self.run_script(kill_with).returncode, -kill_with)
        self.assertEqual(int(self.run_script(0).stdout), steps_left)
        self.expect_same_bits(
            tpcc.compile(self.folder / "run").read, self.commands_weights("data.safetensors")
        )
        lines = (self.folder / "log.jsonl").read_text().splitlines()
        self.assertEqual([json.loads(line)["step"] for line in lines], list(range(1, 13)))

    def test_it_resumes_from_the_last_save_after_a_kill(self):
        self.expect_resumes(signal.SIGKILL, 7)

    def test_it_saves_when_it_is_asked_to_end(self):
        self.expect_resumes(signal.SIGTERM, 5)

    def test_a_callback_may_evaluate_stop_or_raise(self):
        model, seen = tpcc.compile(LLAMA, dims=DIMS), []

        def stop_after_an_epoch(event):
            seen.append(event.after)
            if event.after == "evaluation":
                self.assertAlmostEqual(model.evaluate(self.data)["loss"], event.scores["loss"], 5)
            return event.after == "epoch"

        history = model.fit(self.data, epochs=9, validation=self.data, callback=stop_after_an_epoch)
        self.assertEqual(seen, ["evaluation", *["step"] * 4, "evaluation", "epoch"])
        self.assertEqual(len(history["val_loss"]), 1)
        self.assertRaises(ZeroDivisionError, model.fit, self.data, epochs=10**6, callback=lambda _: 1 / 0)
        for misuse in (
            lambda _: model.step(self.data),
            lambda _: model.fit(self.data),
            lambda _: model.close(),
        ):
            self.assertRaises(tpcc.BadInputError, model.fit, self.data, callback=misuse)

    def test_a_save_has_the_rate_in_hand(self):
        model = tpcc.compile(LLAMA, dims=DIMS)

        def expect_rate(rate):
            model.save(self.folder / "saved")
            for each in (model, tpcc.compile(self.folder / "saved")):
                self.assertEqual(each.step(self.data)["lr"], rate)

        model.fit(self.data, steps=2, lr=0.25, callback=lambda _: model.set_lr(0.125))
        expect_rate(0.125)
        self.assertRaises(ZeroDivisionError, model.fit, self.data, lr=0.5, callback=lambda _: 1 / 0)
        expect_rate(0.5)
        self.assertRaises(tpcc.BadInputError, model.fit, self.data, lr=1, resume=True)
        expect_rate(0.5)

    def test_saving_needs_a_folder(self):
        with self.assertRaisesRegex(tpcc.BadInputError, "folder"):
            tpcc.compile(LLAMA, dims=DIMS).fit(self.data, resume=True)
