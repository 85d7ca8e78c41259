"""From files of conversations to tokens and targets."""

import contextlib
import csv
import gzip
import importlib.util
import io
import json
import random
import re
import tempfile
import unittest
from pathlib import Path
from unittest import mock

import pyarrow
import pyarrow.parquet
import tpcc
from made_tokenizers import of_bytes, save_tokenizer
from tpcc.conversations import records
from tpcc.conversations.prepared import prepare
from tpcc.conversations.tokenizing import Tokenizing
from tpcc.conversations.vocabulary import Vocabulary
from transformers import AutoTokenizer

# TRL carries the templates of published models.
PUBLISHED = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
TOOLS = [
    {"type": "function", "function": {"name": "tide", "description": "The sea's height", "parameters": {}}}
]
CALL = {"type": "function", "function": {"name": "tide", "arguments": {"port": "Oban"}}}


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


TWO_TURNS = [turn("user", "One?"), turn("assistant", "Red"), turn("user", "Two?"), turn("assistant", "Blue")]


class Reading(unittest.TestCase):
    def setUp(self):
        self.enterContext(contextlib.chdir(self.enterContext(tempfile.TemporaryDirectory())))
        save_tokenizer("smollm", "model")
        self.vocabulary = Vocabulary(Path("model"))

    def use_published(self, name, eos):
        template = (PUBLISHED / f"{name}.jinja").read_text()
        tokenizer = of_bytes("qwen")
        tokenizer.add_special_tokens([eos, *re.findall(r"<\|[a-z_]+\|>|<\w+_of_turn>", template)])
        tokenizer.save("model/tokenizer.json")
        config = {"bos_token": "<s>", "eos_token": eos, "chat_template": template}
        Path("model/tokenizer_config.json").write_text(json.dumps(config))
        self.vocabulary = Vocabulary(Path("model"))

    def read_file(self, name, pairs=False, max_length=10_000):
        """Each sequence's text, with its targets in brackets."""
        self.tokenizing = Tokenizing(self.vocabulary, max_length, pairs=pairs)
        self.sequences = [tokens for row in self.tokenizing.read([Path(name)]) for tokens in row]
        self.notes = "\n".join(self.tokenizing.notes.lines())
        return list(map(self.bracketed, self.sequences))

    def bracketed(self, tokens):
        edges = [
            0,
            *(at for at in range(1, len(tokens.ids)) if tokens.weights[at] != tokens.weights[at - 1]),
            None,
        ]
        pieces = (
            self.vocabulary.tokenizer.decode(tokens.ids[a:b].tolist(), False)
            for a, b in zip(edges, edges[1:], strict=False)
        )
        return "".join(
            f"[{piece}]" if tokens.weights[at] else piece for at, piece in zip(edges, pieces, strict=False)
        )

    def read(self, *rows, **how):
        Path("in.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        return self.read_file("in.jsonl", **how)

    def targets(self, row):
        return re.findall(r"\[([^][]*)\]", self.read(row)[0])

    def assert_refused(self, name, contents, message):
        Path(name).write_bytes(contents if isinstance(contents, bytes) else contents.encode())
        with self.assertRaisesRegex(tpcc.BadInputError, message):
            self.read_file(name)


class Layouts(Reading):
    def test_each_gives_the_same_conversation(self):
        whole = [turn("system", "S"), turn("user", "Do\n\nthis"), turn("assistant", "42")]
        for row in (
            {"messages": whole},
            {"messages": json.dumps(whole)},
            {"messages": [turn(m["role"], [{"type": "text", "text": m["content"]}]) for m in whole]},
            {
                "system": "S",
                "conversations": [{"from": "human", "value": "Do\n\nthis"}, {"from": "gpt", "value": "42"}],
            },
            {"prompt": whole[:2], "completion": whole[2:]},
            {"system": "S", "prompt": "Do\n\nthis", "completion": 42},
            {"system": "S", "instruction": "Do", "input": "this", "output": "42"},
        ):
            self.assertEqual(
                self.read(row), ["<|system|>S<|end|><|user|>Do\n\nthis<|end|><|assistant|>[42<|end|>]"]
            )
            self.assertEqual(self.notes, "")

    def test_plain_text_has_no_template_and_ends_with_eos(self):
        self.assertEqual(self.read({"text": "a b"}, {"text": "a b</s>"}), ["a[ b</s>]"] * 2)
        self.vocabulary.use_template(None, "")
        self.assertEqual(self.read({"prompt": "a b", "completion": " c"}), ["a b[ c</s>]"])

    def test_only_the_wanted_replies_are_targets(self):
        self.assertEqual(
            self.targets({"prompt": TWO_TURNS[:3], "completion": TWO_TURNS[3:]}), ["Blue<|end|>"]
        )
        self.assertEqual(
            self.targets({"instruction": "Two?", "output": "B", "history": [["One?", "R"]]}), ["B<|end|>"]
        )
        self.read({"messages": [m | {"weight": w} for m, w in zip(TWO_TURNS, (0, 0.5, 0, 2), strict=True)]})
        self.assertEqual(sorted(set(self.sequences[0].weights)), [0, 0.5, 2])

    def test_a_pair_has_targets_from_where_its_sides_part(self):
        prompt, sides = [turn("user", "Q")], {"chosen": "a 1", "rejected": "a 2"}
        for row in (
            {"prompt": "Q"} | sides,
            {"prompt": prompt} | {side: [turn("assistant", text)] for side, text in sides.items()},
            {side: [*prompt, turn("assistant", text)] for side, text in sides.items()},
        ):
            self.assertEqual(
                self.read(row, pairs=True), [f"<|user|>Q<|end|><|assistant|>a [{n}<|end|>]" for n in "12"]
            )

    def test_what_is_not_used_is_named(self):
        messages = [
            turn("assistant", "Hello"),
            turn("user", "Q", name="Ann"),
            turn("assistant", "A", reasoning="So"),
        ]
        self.read({"id": 1, "tools": TOOLS, "messages": messages}, {"id": 2, "text": "a b"})
        for part in (
            "1: the field 'id' is not used (2 times",
            "'name'",
            "'reasoning'",
            "'tools'",
            "opens its",
        ):
            self.assertIn(part, self.notes)

    def test_truncations_and_drops_are_counted(self):
        rows = (
            {"prompt": "1" * prompt, "completion": "2" * reply} for prompt, reply in [(1, 1), (1, 9), (9, 1)]
        )
        self.assertEqual([len(text.partition("[")[2]) for text in self.read(*rows, max_length=8)], [9, 5])
        self.assertEqual((self.tokenizing.counts.truncated, self.tokenizing.counts.dropped), (1, 1))
        self.assertRegex(self.notes, r"2: a reply is cut short.*\n.*3: a row with no target")

    def test_a_bad_row_is_reported_with_its_line(self):
        good = json.dumps({"text": "a b"}) + "\n\n"
        for row, message in (
            ('{"text": "a"\n' + good, "not valid JSON"),
            ('{"text": "a", "text": "b"}', "the key 'text' is given twice"),
            ('{"promt": "a", "completion": "b"}', 'it has "promt", "completion"'),
            ('{"text": "\\ud83d"}', "surrogate"),
            (json.dumps({"messages": [turn("user", [{"type": "image"}])]}), "not text"),
            (json.dumps({"messages": [turn("user", "a"), turn("assistant", "b", weight=-1)]}), "weight"),
            (
                json.dumps({"messages": [turn("user", "a"), turn("assistant", None, tool_calls=[CALL])]}),
                "tool calls",
            ),
        ):
            self.assert_refused("in.jsonl", good + row, f"in.jsonl:3: .*{message}")
        self.assert_refused("in.jsonl", good.encode() + b'{"text": "caf\xe9"}', "in.jsonl:3: .*UTF-8")


class Templates(Reading):
    def assert_as_transformers(self, row, targets):
        self.assertEqual(self.targets(row), targets)
        tokenizer = AutoTokenizer.from_pretrained("model")
        theirs = tokenizer.apply_chat_template(row["messages"], tools=row.get("tools"))["input_ids"]
        ours = self.sequences[0].ids.tolist()
        self.assertEqual(ours, theirs[: len(ours)])
        self.assertIn(tokenizer.decode(theirs[len(ours) :]).strip(), ("", tokenizer.eos_token))

    def test_published_templates(self):
        for name, eos, end, last in (
            ("smollm2", "<|im_end|>", "<|im_end|>", ""),
            ("llama3", "<|eot_id|>", "<|eot_id|>", ""),
            ("llama3_1", "<|eot_id|>", "<|eot_id|>", ""),
            ("qwen3", "<|im_end|>", "<|im_end|>", "<think>\n\n</think>\n\n"),
            ("gemma3", "<eos>", "<end_of_turn>", ""),
            ("phi3", "<|endoftext|>", "<|end|>", ""),
        ):
            with self.subTest(name):
                self.use_published(name, eos)
                row = {"messages": [turn("system", "Be brief. "), *TWO_TURNS]}
                self.assert_as_transformers(row, [f"Red{end}", f"{last}Blue{end}"])
                self.assertEqual(self.vocabulary.tokenizer.id_to_token(self.vocabulary.end_of_turn()), end)

    def test_a_last_reply_that_ends_otherwise_than_the_rest(self):
        self.use_published("olmo3_instruct", "<|endoftext|>")
        self.assert_as_transformers({"messages": TWO_TURNS}, ["Red<|im_end|>", "Blue<|endoftext|>"])

    def test_tools_and_reasoning(self):
        self.use_published("qwen3", "<|im_end|>")
        first = [turn("user", "Hi"), turn("assistant", "Yo", reasoning_content="Lost")]
        call = turn("assistant", None, tool_calls=[CALL], reasoning_content="Ask")
        messages = [*first, turn("user", "Now?"), call, turn("tool", "3"), turn("assistant", "High")]
        called = '<think>\nAsk\n</think>\n\n<tool_call>\n{"name": "tide", "arguments": {"port": "Oban"}}'
        called += "\n</tool_call>"
        replies = ["Yo", called, "<think>\n\n</think>\n\nHigh"]
        self.assert_as_transformers(
            {"tools": TOOLS, "messages": messages}, [f"{r}<|im_end|>" for r in replies]
        )
        self.assertIn("leaves out a reply's reasoning", self.notes)

    def test_arguments_in_a_string_are_not_quoted_again(self):
        self.use_published("llama3_1", "<|eot_id|>")
        call = {"function": {"name": "tide", "arguments": '{"port":"Oban"}'}}
        row = {"messages": [turn("user", "Now?"), turn("assistant", None, tool_calls=[call])]}
        self.assertEqual(self.targets(row), ['{"name": "tide", "parameters": {"port": "Oban"}}<|eot_id|>'])

    def test_generation_tags_are_followed(self):
        self.use_published("smollm2_training", "<|im_end|>")
        self.read({"messages": TWO_TURNS})
        theirs = AutoTokenizer.from_pretrained("model").apply_chat_template(
            TWO_TURNS, return_assistant_tokens_mask=True
        )
        self.assertEqual(
            self.sequences[0].weights.tolist(), theirs["assistant_masks"][: len(self.sequences[0].ids)]
        )


class Files(Reading):
    ROWS = [{"prompt": 'Say "é", then;\nstop', "completion": "007"}, {"prompt": "b", "completion": "NA"}]

    def as_csv(self, **dialect):
        text = io.StringIO()
        writer = csv.DictWriter(text, list(self.ROWS[0]), **dialect)
        writer.writeheader()
        writer.writerows(self.ROWS)
        return text.getvalue()

    def test_each_form_gives_the_same(self):
        clean, lines = self.read(*self.ROWS), [json.dumps(row, ensure_ascii=False) for row in self.ROWS]
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(self.ROWS), "in.parquet")
        Path("in.jsonl.gz").write_bytes(gzip.compress("\n".join(lines).encode()))
        forms = {
            "windows.jsonl": "\ufeff" + "\r\n\r\n".join(lines),
            "list.json": json.dumps(self.ROWS, indent=2),
            "spread.jsonl": "\n".join(json.dumps(row, indent=1) for row in self.ROWS),
            "plain.csv": self.as_csv(),
            "excel.csv": "\ufeffsep=;\r\n"
            + self.as_csv(delimiter=";").replace("prompt", "Prompt ")
            + ";\r\n",
            "tabs.tsv": "My chats\n\n" + self.as_csv(delimiter="\t"),
        }
        for name, text in forms.items():
            Path(name).write_bytes(text.encode())
        for name in (*forms, "in.parquet", "in.jsonl.gz"):
            with self.subTest(name), mock.patch.object(records, "CHUNK", 7):
                self.assertEqual(self.read_file(name), clean)

    def test_lists_in_cells_and_columns(self):
        rows = [{"messages": TWO_TURNS}, {"messages": [TWO_TURNS[0], TWO_TURNS[1] | {"weight": 2}]}]
        clean = self.read(*rows)
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), "in.parquet")
        Path("in.csv").write_text("messages\n" + "".join(f'"{row["messages"]}"\n' for row in rows))
        self.assertEqual([self.read_file("in.parquet"), self.read_file("in.csv")], [clean, clean])

    def test_what_is_ambiguous_is_refused(self):
        self.assert_refused("in.csv", "prompt,completion\na,b\nc,d, and e\n", "in.csv:3: .*3 cells")
        self.assert_refused("in.csv", 'prompt,completion\na,"b\nc,d\n', "in.csv:2: ")
        self.assert_refused("in.csv", "a,b\nc,d\n", "no header")
        self.assert_refused("in.csv", self.as_csv().encode("utf-16"), "UTF-8")
        self.assert_refused("in.json", json.dumps(self.ROWS)[:-1], "ends within its list")

    def test_damaged_files_are_read_or_refused(self):
        """The readers' fuzz target: no damage raises anything else."""
        self.use_published("qwen3", "<|im_end|>")
        rich = {
            "tools": TOOLS,
            "messages": [*TWO_TURNS[:3], turn("assistant", None, tool_calls=[CALL], weight=1)],
        }
        seeds = {"in.jsonl": "\n".join(map(json.dumps, [rich, *self.ROWS])), "in.csv": self.as_csv()}
        pieces, chance = (
            ['"', ",", "\n", "[", "]", "{}", "[]", "null", "1", "\0", "\\", '"a"', ""],
            random.Random(0),
        )
        for _ in range(400):
            name, text = chance.choice(list(seeds.items()))
            start, end = chance.choice([found.span() for found in re.finditer(r'"[^"]*"|\{[^{}]*\}|.', text)])
            Path(name).write_text(text[:start] + chance.choice(pieces) + text[end:])
            with contextlib.suppress(tpcc.BadInputError):
                self.assertTrue(all(tokens.endswith("]") for tokens in self.read_file(name)))

    def test_tokens_are_cached_by_all_that_they_depend_on(self):
        self.enterContext(mock.patch.dict("os.environ", TPCC_CACHE_DIR="cache"))

        def folder(max_length=50):
            return prepare([Path("in.jsonl")], self.vocabulary, max_length, pairs=False, quiet=True).folder

        self.read(*self.ROWS)
        folders = [folder(), folder(49)]
        with mock.patch.object(Tokenizing, "read", side_effect=AssertionError):
            self.assertEqual(folder(), folders[0])
        self.read(*self.ROWS[::-1])
        folders.append(folder())
        self.vocabulary.add_special_tokens(["Say"])
        self.assertEqual(len({*folders, folder()}), 4)


if __name__ == "__main__":
    unittest.main()
