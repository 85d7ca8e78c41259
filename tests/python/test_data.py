"""How Model takes its data: Keras's spellings, text files and prompts, and evaluation in any batches."""

import contextlib
import json
import tempfile
import unittest
import warnings
from pathlib import Path

import numpy as np
import tpcc
from tokenizers import Tokenizer, models, pre_tokenizers, processors

A, B, TARGETS = np.array([[1, 2, 4, 8], [1, 1, 1, 1], [0, 0, 3, 1]], np.float32)


def opened(model, **keywords):
    Path("m.json").write_text(json.dumps({"tpcc": 1, "batch": "B", "loss": "loss"} | model))
    return tpcc.compile("m.json", threads=1, **keywords)


def summing(first="a", second="b", last="targets"):
    """The loss is the mean of |first + 2 second - last|."""
    model = {
        "dims": {"B": 2},
        "inputs": {name: {"shape": ["B"]} for name in (first, second, last)},
        "params": {"w": {"shape": [], "init": "ones"}},
        "nodes": [
            {"out": "out", "op": "mul", "in": [first, "w"]},
            {"out": "out", "op": "add", "in": ["out", second]},
            {"out": "out", "op": "add", "in": ["out", second]},
            {"out": "loss", "op": "l1_loss", "in": ["out", last]},
        ],
        "outputs": ["out"],
    }
    return opened(model, lr=0)


def bigram(vocabulary, **keywords):
    model = {
        "dims": {"B": 2, "T": 4},
        "inputs": {name: {"shape": ["B", "T"], "dtype": "i32"} for name in ("input_ids", "targets")},
        "params": {"table": {"shape": [vocabulary, vocabulary], "init": {"normal": 1}}},
        "nodes": [
            {"out": "logits", "op": "embedding", "in": ["input_ids", "table"]},
            {"out": "loss", "op": "cross_entropy", "in": ["logits", "targets"]},
        ],
        "outputs": ["logits"],
    }
    return opened(model, lr=0, **keywords)


def tokenizer_with_bos():
    tokenizer = Tokenizer(models.WordLevel({"<s>": 0, "a": 1, "b": 2}, "<s>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.add_special_tokens(["<s>"])
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    return tokenizer


class Data(unittest.TestCase):
    def setUp(self):
        self.enterContext(contextlib.chdir(self.enterContext(tempfile.TemporaryDirectory())))
        self.enterContext(warnings.catch_warnings())
        warnings.simplefilter("error")

    def test_x_and_y_fill_the_inputs(self):
        model = summing()
        for x in ([A, B], (A, B), {"b": B, "a": A}):
            self.assertEqual(model.evaluate(x=x, y=TARGETS, verbose=0, return_dict=True), {"loss": 4.75})
            self.assertEqual(model.predict(x=x)["out"].tolist(), [3, 4, 6, 10])
            history = model.fit(x, y=TARGETS, validation_data=(x, TARGETS * 0))
            self.assertEqual((history["loss"], history["val_loss"]), ([4.75], [5.75]))

    def test_an_input_of_that_name_wins(self):
        self.assertEqual(summing("y", "x").fit(x=B, y=A, targets=TARGETS)["loss"], [4.75])
        self.assertEqual(summing("b", "x").fit(b=A, x=B, y=TARGETS)["loss"], [4.75])
        self.assertEqual(summing(last="validation_split").fit(A, B, validation_split=TARGETS)["loss"], [4.75])

    def test_validation_split_holds_out_the_last_rows(self):
        history = summing().fit([A, B], TARGETS, validation_split=0.3)
        self.assertEqual((history["loss"], history["val_loss"]), ([3.5], [6]))
        self.assertRaisesRegex(tpcc.BadInputError, "empty", summing().fit, A, B, TARGETS, validation_split=1)

    def test_every_unknown_keyword_is_named(self):
        with self.assertRaisesRegex(tpcc.BadInputError, "fit has no keyword 'queue', 'workers'"):
            summing().fit(A, B, TARGETS, queue=10, workers=2)
        with self.assertRaisesRegex(tpcc.BadInputError, "class_weight is for a model from Keras"):
            summing().fit(A, B, TARGETS, class_weight={0: 1})

    def test_evaluation_is_over_all_targets(self):
        model = bigram(5)
        ids, targets = np.random.default_rng(0).integers(0, 5, (2, 3, 4), dtype=np.int32)
        targets[0, 1:] = targets[1] = -100
        counted = targets >= 0
        logits = model.read("table").astype(np.float64)[ids[counted]]
        targets[2, 0] = logits[1].argmax()
        loss = (np.log(np.exp(logits).sum(1)) - logits[np.arange(5), targets[counted]]).mean()
        accuracy = (logits.argmax(1) == targets[counted]).mean()
        for size in (1, 2, 3):
            scores = model.evaluate(ids, targets, batch_size=size)
            self.assertEqual(list(scores), ["loss", "perplexity", "token_accuracy"])
            np.testing.assert_allclose(list(scores.values()), [loss, np.exp(loss), accuracy], rtol=1e-5)
        history = model.fit(ids, targets, batch_size=1, validation=(ids, targets))
        np.testing.assert_allclose(history["val_loss"], loss, rtol=1e-5)

    def test_text_takes_the_tokenizer_beside_the_weights(self):
        Path("text").write_text("a b " * 4)
        self.assertRaisesRegex(tpcc.BadInputError, "needs a tokenizer", bigram(300).fit, "text")
        bigram(256).save("weights")
        self.assertRaisesRegex(
            tpcc.BadInputError, "does not exist", bigram(256, tokenizer="weights").fit, "text"
        )
        tokenizer_with_bos().save("weights/tokenizer.json")
        ids = np.array([0, *[1, 2] * 4])
        for weights in ("weights", "weights/model.safetensors"):
            model = bigram(256, weights=weights)
            self.assertEqual(
                model.evaluate("text"), model.evaluate(ids[:8].reshape(2, 4), ids[1:].reshape(2, 4))
            )

    def test_a_tokenizer_neither_cuts_nor_pads_and_keeps_its_settings(self):
        Path("text").write_text("a b " * 20)
        tokenizer = tokenizer_with_bos()
        model = bigram(3, tokenizer=tokenizer)
        whole = model.evaluate("text")
        tokenizer.enable_truncation(9, direction="left")
        tokenizer.enable_padding(length=9, pad_id=2, pad_token="b")
        before = tokenizer.to_str()
        self.assertEqual(model.evaluate("text"), whole)
        self.assertEqual(model.sample(["a"], 1)[0].prompt.tolist(), [0, 1])
        self.assertEqual(tokenizer.to_str(), before)

    def test_records_and_token_files_are_not_quietly_text(self):
        model = bigram(256)
        for name, text in (("rows.CSV", "a,b\n1,2\n3"), ("rows.txt", '{"a": 1}\n')):
            Path(name).write_text(text)
            self.assertWarnsRegex(UserWarning, "looks like CSV or JSON", model.evaluate, name)
        np.arange(9, dtype=np.uint16).tofile("tokens.u16")
        self.assertRaisesRegex(tpcc.BadInputError, "is not text", model.fit, "tokens.u16")

    def test_text_never_goes_past_the_tokenizer(self):
        model = bigram(256, tokenizer=tokenizer_with_bos())
        model.save("texts")
        Path("texts/a.txt").write_text("a b " * 4)
        self.assertEqual(
            model.fit(data="texts/a.txt", eval_data="texts/a.txt"),
            model.fit("texts/a.txt", validation="texts/a.txt"),
        )
        self.assertRaisesRegex(tpcc.BadInputError, "raw bytes", model.fit, "texts")
        self.assertRaisesRegex(tpcc.BadInputError, "raw bytes", model.fit, "texts/a.txt", validation="texts")
        np.save("texts/a.npy", np.arange(9))
        self.assertEqual(len(model.fit("texts")["step_loss"]), 1)

    def test_no_output_replaces_the_text_or_the_tokenizer(self):
        tokenizer_with_bos().save("words.json")
        for name in ("a.txt", "b.txt"):
            Path(name).write_text("a b " * 4)
        Path("link").hardlink_to("a.txt")
        before = {name: Path(name).read_bytes() for name in ("a.txt", "b.txt", "words.json")}
        model = bigram(3, tokenizer="words.json")
        for log in (*before, "link", "run/../a.txt"):
            for spelling in ("validation", "validation_data", "eval_data"):
                with self.assertRaisesRegex(tpcc.BadInputError, "would replace"):
                    model.fit("a.txt", folder="run", log=log, **{spelling: "b.txt"})
        self.assertRaisesRegex(tpcc.BadInputError, "would replace", model.save_checkpoint, "words.json")
        self.assertEqual({name: Path(name).read_bytes() for name in before}, before)

    def test_a_prompt_has_one_bos_and_top_p_zero_is_greedy(self):
        model = bigram(3, tokenizer=tokenizer_with_bos())
        self.assertEqual([c.prompt.tolist() for c in model.sample(["<s>a", "a"], 1)], [[0, 1], [0, 1]])
        greedy = model.sample([[1]] * 8, 3)[0].tokens.tolist()
        narrow = model.sample([[1]] * 8, 3, temperature=50, top_p=0)
        self.assertEqual([c.tokens.tolist() for c in narrow], [greedy] * 8)
