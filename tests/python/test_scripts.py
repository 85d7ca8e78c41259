"""The scripts in python/ that prepare data and weights, and the schema of model files.

Run with `python -m unittest tests/test_scripts.py`.
"""

import argparse
import contextlib
import io
import json
import os
import sys
import tempfile
import unittest
from pathlib import Path
from unittest import mock

import jsonschema
import torch
from safetensors.torch import load_file
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

ROOT = Path(__file__).resolve().parents[2]
sys.path.insert(0, str(ROOT / "python"))
import convert_checkpoint  # noqa: E402
import make_conversations  # noqa: E402
import make_tokens  # noqa: E402


class InScratchFolder(unittest.TestCase):
    def setUp(self):
        self.enterContext(contextlib.chdir(self.enterContext(tempfile.TemporaryDirectory())))

    def call(self, script, words, status=0):
        with (
            mock.patch("sys.argv", ["script", *words.split(), "-o", "out"]),
            contextlib.redirect_stderr(io.StringIO()) as said,
        ):
            self.assertEqual(script.main(), status, said.getvalue())
        return said.getvalue()


def touch():
    Path("touched").touch()


class TouchesWhenLoaded:
    def __reduce__(self):
        return touch, ()


class Checkpoints(InScratchFolder):
    def test_lightning_with_tied_weights_and_foreign_classes(self):
        weight = torch.randn(2, 3).T
        state = {"model.a": weight, "model.b": weight}
        torch.save(
            {"state_dict": state, "hyper_parameters": argparse.Namespace(path=Path("x")), "epoch": 3},
            "c.ckpt",
        )
        self.call(convert_checkpoint, "c.ckpt --strip-prefix model.")
        torch.testing.assert_close(load_file("out"), {"a": weight, "b": weight})

    def test_shards_of_a_wrapped_model(self):
        os.mkdir("hf")
        for name in "ab":
            torch.save(
                {f"module._orig_mod.{name}": torch.ones(1).half()},
                f"hf/{name}.bin",
                _use_new_zipfile_serialization=name == "a",
            )
        Path("hf/pytorch_model.bin.index.json").write_text(
            json.dumps({"weight_map": {"a": "a.bin", "b": "b.bin"}})
        )
        self.call(convert_checkpoint, "hf")
        torch.testing.assert_close(load_file("out"), {name: torch.ones(1).half() for name in "ab"})

    def test_code_in_a_file_does_not_run(self):
        torch.save({"w": torch.ones(1), "extra": TouchesWhenLoaded()}, "c.pt")
        self.assertIn("not a tensor: extra", self.call(convert_checkpoint, "c.pt"))
        self.assertFalse(Path("touched").exists())

    def test_refusals(self):
        torch.save(torch.nn.Linear(1, 1), "whole.pt")
        Path("junk.pt").write_text("junk")
        self.assertIn("state_dict", self.call(convert_checkpoint, "whole.pt", 2))
        self.assertIn("cannot read", self.call(convert_checkpoint, "junk.pt", 2))


class Conversations(InScratchFolder):
    def setUp(self):
        super().setUp()
        words = ["<pad>", "<end>", "user", "assistant", "a", "b", "c"]
        backend = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, "<pad>"))
        backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
        template = (
            "{% for m in messages %}{{ m.role }} {{ m.content }} <end> {% endfor %}"
            "{{ 'assistant ' * add_generation_prompt }}"
        )
        PreTrainedTokenizerFast(
            tokenizer_object=backend, eos_token="<end>", chat_template=template
        ).save_pretrained("model")

    def write(self, *records):
        Path("in").write_text("\ufeff" + "\r\n\n".join(map(json.dumps, records)))

    def test_only_replies_are_targets(self):
        turns = [{"from": who, "value": word} for who, word in zip(["human", "gpt"] * 2, "abca", strict=True)]
        self.write({"prompt": "a", "completion": "b c"}, {"conversations": turns})
        self.call(make_conversations, "model in")
        data, _ = load_file("out"), -100
        self.assertEqual(
            data["input_ids"].tolist(), [[2, 4, 1, 3, 5, 6, 0, 0, 0, 0, 0], [2, 4, 1, 3, 5, 1, 2, 6, 1, 3, 4]]
        )
        self.assertEqual(
            data["targets"].tolist(), [[_, _, _, 5, 6, 1, _, _, _, _, _], [_, _, _, 5, 1, _, _, _, _, 4, 1]]
        )
        self.assertEqual(data["tpcc.lengths"].tolist(), [6, 11])

    def test_truncations_are_counted(self):
        self.write(
            *(
                {"prompt": prompt, "completion": reply}
                for prompt, reply in [("a", "b"), ("a", "b b"), ("a a a", "b")]
            )
        )
        self.assertIn(
            "1 were truncated and 1 had no reply", self.call(make_conversations, "model in --max-length 5")
        )

    def test_a_bad_line_is_named(self):
        self.write({"prompt": "a", "completion": "b"}, {"messages": [{"role": "user", "content": "a"}]})
        self.assertIn("in:3: the assistant never replies", self.call(make_conversations, "model in", 2))


class Schema(unittest.TestCase):
    def setUp(self):
        schema = json.loads((ROOT / "docs" / "model.schema.json").read_text())
        jsonschema.Draft7Validator.check_schema(schema)
        self.validator = jsonschema.Draft7Validator(schema)

    def test_every_model_is_valid(self):
        paths = [
            *ROOT.glob("models/*.json"),
            *ROOT.glob("models/std/*.json"),
            *ROOT.glob("tests/golden/cases/model-[gm]*/model.json"),
            *ROOT.glob("tests/golden/cases/ops-*/model.json"),
        ]
        self.assertGreater(len(paths), 15)
        for path in paths:
            self.validator.validate(json.loads(path.read_text()))

    def test_faults_of_form_are_caught(self):
        for name in ("unknown-attribute", "negative-size", "newer-format"):
            self.assertFalse(
                self.validator.is_valid(
                    json.loads((ROOT / "tests" / "golden" / "rejects" / f"{name}.json").read_text())
                ),
                name,
            )


class Inputs(InScratchFolder):
    def test_no_script_replaces_an_input(self):
        Path("model").mkdir()
        Path("model/pytorch_model.bin.index.json").write_text('{"weight_map": {"w": "shard.bin"}}')
        for script, words, inputs in (
            (make_tokens, "model a b", ["b", "model/tokenizer.json"]),
            (make_conversations, "model a --template b", ["a", "b", "model/tokenizer_config.json"]),
            (convert_checkpoint, "a", ["a"]),
            (convert_checkpoint, "model", ["model/shard.bin"]),
        ):
            for name in inputs:
                for link in (os.link, os.symlink):
                    Path(name).write_text("mine")
                    link(name, "out")
                    self.assertIn("would replace the input", self.call(script, words, 2))
                    self.assertEqual(Path(name).read_text(), "mine")
                    Path("out").unlink()

    def test_records_are_not_quietly_text(self):
        Tokenizer(models.WordLevel({"?": 0}, "?")).save("tokenizer.json")
        Path("rows.jsonl").write_text('{"text": "a"}')
        self.assertIn(
            "rows.jsonl is taken as plain text", self.call(make_tokens, "tokenizer.json rows.jsonl")
        )
