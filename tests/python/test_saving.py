"""What Model.save writes opens as the same model, and no load or save loses anything."""

import contextlib
import json
import shutil
import tempfile
import unittest
import warnings
from pathlib import Path

import numpy as np
import tpcc
from tokenizers import Tokenizer, models, pre_tokenizers

STORED = Path(__file__).resolve().parent.parent / "files" / "release-0.1.0"
X = np.arange(6, dtype=np.float32).reshape(2, 3) / 4
IDS = np.array([[1, 2, 3, 0]], np.int32)
LLAMA = {
    "model_type": "llama",
    "vocab_size": 8,
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "attention_dropout": 0.0,
}


def write(path, contents):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(json.dumps(contents))


def module(op):
    return {"inputs": ["x"], "nodes": [{"out": "x", "op": op, "in": ["x"]}], "outputs": ["x"]}


def tokenizer_of(words):
    tokenizer = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    return tokenizer


def opened(path, **keywords):
    return tpcc.compile(path, threads=1, **keywords)


class Saving(unittest.TestCase):
    def setUp(self):
        self.enterContext(contextlib.chdir(self.enterContext(tempfile.TemporaryDirectory())))
        self.enterContext(warnings.catch_warnings())
        warnings.simplefilter("error")
        write("far/inner.json", {"tpcc": 1, "modules": {"Inner": module("tanh")}})
        outer = {"tpcc": 1, "include": [str(Path("far/inner.json").absolute())]}
        write("parts/outer.json", outer | {"modules": {"Outer": module("Inner")}})
        self.model = {
            "tpcc": 1,
            "include": ["../parts/outer.json", "std/transformer"],
            "dims": {"B": 2, "gain": 1},
            "batch": "B",
            "inputs": {"x": {"shape": ["B", 3]}},
            "params": {"fc.weight": {"shape": [3, 3], "init": {"normal": 1}}},
            "nodes": [
                {"out": "y", "op": "linear", "in": ["x", "fc.weight"]},
                {"out": "y", "op": "Outer", "name": "outer", "in": ["y"]},
                {"out": "y", "op": "LayerNorm", "name": "norm", "in": ["y"]},
                {"out": "y", "op": "mul", "in": ["y", {"expr": "gain"}]},
                {"out": "loss", "op": "mse_loss", "in": ["y", "x"]},
            ],
            "outputs": ["y"],
            "loss": "loss",
            "train": {"optimizer": "sgd", "lr": 0.01},
        }
        write("own/model.json", self.model)

    def assert_same(self, model, folder, data=(X,)):
        """Their second steps agree only if their first ones moved the same weights as far."""
        again = opened(folder)
        self.assertEqual(again.trainable, model.trainable)
        for _ in range(2):
            self.assertEqual(again.step(*data), model.step(*data))
        return again

    def test_dims_includes_and_edits_outlive_their_files(self):
        model = opened("own/model.json", dims={"gain": "3/2"})
        model.write("fc.weight", np.eye(3))
        for folder in ("far", "parts", "own"):
            shutil.rmtree(folder)
        model.save("saved")
        self.assert_same(model, shutil.move("saved", "moved"))

    def test_flags_are_kept_until_the_next_save_or_an_override(self):
        opened("own/model.json").save("saved")
        flags = {"lora": "fc", "lora_rank": 2, "lora_alpha": 5, "unfreeze": ["norm"], "autocast": "bf16"}
        model = opened("saved", param_dtype="bf16", warmup=3, seed=4, **flags)
        model.write("fc.lora_B.weight", np.ones((3, 2)))
        model.set_lr(0.3)
        model.save("saved")
        self.assert_same(model, "saved")
        self.assertEqual(opened("saved", lr=0).step(X)["lr"], 0)
        plain = opened("own/model.json", dims={"gain": 2})
        plain.save("saved")
        self.assert_same(plain, "saved")

    def test_saving_into_the_source_folder_spares_the_source(self):
        model, original = opened("own/model.json", dims={"gain": 2}), Path("own/model.json").read_bytes()
        for _ in range(2):
            model.save("far/../own")
            model = self.assert_same(model, "own")
        self.assertEqual(Path("own/model.json").read_bytes(), original)

    def test_a_plan_saves_as_a_model(self):
        model = opened(STORED / "model.plan", dims={"H": 2})
        model.save("saved")
        self.assert_same(model, "saved", (X, X[:, :2]))

    def test_folders_without_settings_open(self):
        shutil.copytree(STORED / "case", "old")
        shutil.copy(STORED / "run" / "model.safetensors", "old")
        weight = opened("old").read("fc.weight")
        write("old/config.json", LLAMA)
        with self.assertWarnsRegex(UserWarning, "model.json is used"):
            np.testing.assert_array_equal(opened("old").read("fc.weight"), weight)

    def test_a_checkpoint_notices_another_meaning(self):
        for seed in range(2):
            opened("own/model.json", seed=seed).save(f"base{seed}")
        opened("base0", lora="fc").save_checkpoint("checkpoint")
        opened("base0", lora="fc", dims={"B": 7}).load_checkpoint("checkpoint")
        rescaled = opened("base1", lora="fc", lora_alpha=1)
        before = rescaled.read("fc.weight")
        self.assertRaisesRegex(tpcc.BadInputError, "--lora-alpha", rescaled.load_checkpoint, "checkpoint")
        np.testing.assert_array_equal(rescaled.read("fc.weight"), before)
        for folder, flags, warning in (
            ("base1", {}, "other values for the frozen 'fc.weight'"),
            ("base0", {"dims": {"gain": 2}}, "gain was 1"),
            ("base0", {"unfreeze": "norm"}, "other parameters are trained"),
        ):
            with self.assertWarnsRegex(UserWarning, warning):
                opened(folder, lora="fc", **flags).load_checkpoint("checkpoint")

    def test_ranks_save_and_survive_a_failed_load(self):
        with opened("own/model.json", dims={"gain": 2}, fsdp=2) as model:
            self.assertRaises(tpcc.BadInputError, model.load_checkpoint, "absent")
            model.save("saved")
            np.testing.assert_allclose(opened("saved").run(X)["y"], model.run(X)["y"], rtol=1e-5)

    def make_hugging_face_folder(self):
        write("hf/config.json", LLAMA)
        opened("hf", weights=[]).save("random")
        shutil.copy("random/model.safetensors", "weights")
        opened("hf", weights="weights").session.use_file("save", "hf")
        tokenizer_of("abcdefgh").save("hf/tokenizer.json")

    def test_a_hugging_face_model_keeps_its_loss_dims_and_tokenizer(self):
        self.make_hugging_face_folder()
        model = opened("hf", loss="grpo", dims={"T": 5}, tokenizer=tokenizer_of("hgfedcba"))
        edited = opened("random/model.json", weights="hf", dims={"eps": 0.5})
        shutil.rmtree("hf")
        model.save("saved")
        again = opened("saved")
        self.assertEqual(again.inputs, model.inputs)
        self.assertEqual(again._shape("input_ids"), model._shape("input_ids"))
        self.assertEqual(again._codec.encode("a b").tolist(), [7, 6])
        self.assertEqual(opened("saved", loss="cross-entropy").inputs, ["input_ids", "targets"])
        edited.save("saved")
        self.assertEqual(self.assert_same(edited, "saved", (IDS, IDS))._codec.encode("a b").tolist(), [0, 1])

    def test_transformers_does_not_take_a_lora_folder_for_its_base(self):
        self.make_hugging_face_folder()
        model = opened("hf", lora="q_proj")
        model.save("tuned")
        self.assertEqual(opened("tuned").trainable, model.trainable)
        warnings.simplefilter("ignore")
        from transformers import AutoModelForCausalLM

        AutoModelForCausalLM.from_pretrained("hf")
        self.assertRaisesRegex(OSError, "run-tpcc-merge", AutoModelForCausalLM.from_pretrained, "tuned")
