"""tune, chat and export, on a small random model."""

import contextlib
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import unittest
from pathlib import Path

import numpy as np
import peft
import torch
import tpcc
import transformers
from made_tokenizers import SIZE, TEMPLATE, save_tokenizer
from safetensors.numpy import load_file

TPCC = Path(__file__).resolve().parents[2] / "build" / "tpcc"
FACTS = {"a graph": "the plan", "each op": "one kernel", "the loss": "a scalar", "a rank": "its own rows"}
TUNE = "tune base --data chats.jsonl --batch-size 4 --threads 1 --autocast none"


def make_base(folder, layers=1, **more):
    torch.manual_seed(0)
    save_tokenizer("llama2", folder)
    sizes = {
        "hidden_size": 32,
        "intermediate_size": 64,
        "num_hidden_layers": layers,
        "num_attention_heads": 2,
    }
    config = transformers.AutoConfig.for_model(
        "mistral",
        vocab_size=SIZE,
        num_key_value_heads=1,
        initializer_range=0.3,
        sliding_window=6,
        **sizes,
        **more,
    )
    transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)


def write_rows(name, rows):
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))


def command(words, *more, status=0, typed=None):
    """Through the tpcc command, which finds the Python package on the PATH."""
    ran = subprocess.run([TPCC, *words.split(), *more], input=typed, capture_output=True, text=True)
    assert ran.returncode == status, f"status {ran.returncode}: {ran.stderr}"
    return ran.stdout if status == 0 else ran.stderr


def logged(name, key="loss"):
    return [entry[key] for entry in map(json.loads, Path(name).read_text().splitlines()) if key in entry]


def in_transformers(model, folder, prompt, **settings):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    given = tokenizer.apply_chat_template(
        [{"role": "user", "content": prompt}], add_generation_prompt=True, return_tensors="pt"
    )
    config = transformers.GenerationConfig.from_pretrained(folder)
    config.update(max_new_tokens=12, **settings)
    return model.generate(**given, generation_config=config)[0, given["input_ids"].shape[1] :].tolist()


def load(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def setUpModule():
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    unittest.enterModuleContext(contextlib.chdir(unittest.enterModuleContext(tempfile.TemporaryDirectory())))
    Path("bin").mkdir()
    Path("bin/tpcc-text").write_text(f'#!/bin/sh\nexec "{sys.executable}" -m tpcc "$@"\n')
    Path("bin/tpcc-text").chmod(0o755)
    os.environ["PATH"] = f"{Path('bin').resolve()}{os.pathsep}{os.environ['PATH']}"
    make_base("base")
    write_rows("chats.jsonl", ({"prompt": prompt, "completion": reply} for prompt, reply in FACTS.items()))
    command(f"{TUNE} --lora all-linear --steps 150 --lr 0.02 --log run.jsonl --tensorboard curves -o run")


class ATunedRun(unittest.TestCase):
    def test_it_holds_only_adapters_and_has_learnt(self):
        self.assertTrue(
            all(".lora_" in name and "lm_head" not in name for name in load_file("run/model.safetensors"))
        )
        replies = command("chat run", typed="\n/clear\n".join(FACTS))
        self.assertEqual(replies.splitlines(), list(FACTS.values()))
        self.assertIn(b"train/loss", next(Path("curves").iterdir()).read_bytes())

    def test_transformers_and_peft_give_its_replies(self):
        wanted = json.loads(command("chat run --json --prompt", "a rank"))["tokens"]
        command("export run --format hf -o hf")
        command("export run --format peft -o peft")
        self.assertEqual(transformers.AutoConfig.from_pretrained("hf").dtype, torch.bfloat16)
        self.assertEqual(in_transformers(load("hf"), "hf", "a rank"), wanted)
        self.assertEqual(
            in_transformers(peft.AutoPeftModelForCausalLM.from_pretrained("peft"), "peft", "a rank"), wanted
        )
        self.assertEqual(command("chat base --weights peft --prompt", "a rank"), "its own rows\n")

    def test_text_is_decoded_after_its_prompt(self):
        prompt = "<|user|>a rank<|end|><|assistant|>its"
        with tpcc.compile("run") as model:
            self.assertEqual(model.generate(prompt), " own rows")
        self.assertEqual(
            command("generate run/model.json --weights run --prompt", prompt), f"{prompt} own rows\n"
        )

    def test_an_export_replaces_only_its_own_kind(self):
        command("export run --format peft -o out")
        Path("out/notes.txt").touch()
        command("export run --format hf -o out")
        self.assertEqual([path.name for path in Path("out").glob("[an]*")], ["notes.txt"])
        for target in ("run", "base", "base/config.json"):
            self.assertIn(
                "would replace", command(f"export run --format hf --overwrite -o {target}", status=2)
            )
        Path("mine.gguf").write_text("GGUF")
        self.assertIn("export did not write", command("export run --format gguf -o mine.gguf", status=2))
        for _ in range(2):
            command("export run --format gguf -o again.gguf")
        shutil.copytree("base", "mine")
        self.assertIn("export did not write", command("export run --format hf -o mine", status=2))

    def test_its_base_may_move_but_not_change(self):
        Path("base").rename("moved")
        self.addCleanup(Path("moved").rename, "base")
        self.assertIn("--base", command("chat run --prompt a", status=2))
        self.assertEqual(command("chat run --base moved --prompt", "the loss"), "a scalar\n")
        make_base("other", tie_word_embeddings=False, rms_norm_eps=1e-3)
        with Path("other/model.safetensors").open("r+b") as file:
            file.seek(-2, os.SEEK_END)
            file.write(b"\0\0")
        for words in ("chat run --prompt a", "export run --format gguf -o x.gguf"):
            self.assertIn("another base", command(f"{words} --base other", status=2))
        self.assertFalse(Path("x.gguf").exists())

    def test_it_goes_on_to_preferences(self):
        write_rows(
            "pairs.jsonl", ({"prompt": p, "chosen": "no", "rejected": reply} for p, reply in FACTS.items())
        )
        command(
            "tune run --data pairs.jsonl --steps 6 --lr 0.01 --autocast none --log dpo.jsonl -o preferred"
        )
        self.assertAlmostEqual(logged("dpo.jsonl")[0], np.log(2), 5)
        self.assertEqual(logged("dpo.jsonl", "accuracy")[-1], 1)


class Chatting(unittest.TestCase):
    def test_a_kept_cache_gives_the_same_tokens(self):
        """The window's ring has gone round many times by the second call."""
        first = np.arange(10, 200, dtype=np.int32)
        with tpcc.compile("base") as model:

            def generate(prompt, keeps):
                return model.session.generate(
                    0, [prompt], 5, tpcc.session.Decoding(keeps_cache=keeps, stop=first[:1])
                )

            longer = np.concatenate([first, generate(first, True).tokens[0], first[:41]])
            kept, fresh = generate(longer, True), generate(longer, False)
            self.assertEqual((kept.reused, kept.tokens.tolist()), (len(first) + 4, fresh.tokens.tolist()))
            np.testing.assert_allclose(kept.logprobs, fresh.logprobs, atol=1e-4)
            generate(first, True)
            model.write("model.norm.weight", np.ones(32))
            self.assertEqual(generate(longer, True).reused, 0)

    def test_the_generation_config_is_honoured(self):
        shutil.copytree("base", "penalised")
        Path("penalised/generation_config.json").write_text(
            '{"repetition_penalty": 0.6, "max_new_tokens": 12}'
        )
        chat = "chat penalised --quantize none --json --prompt a"
        ours, plain = (
            json.loads(command(f"{chat} {more}"))["tokens"] for more in ("", "--repetition-penalty 1")
        )
        self.assertEqual(ours, in_transformers(load("penalised"), "penalised", "a"))
        self.assertNotEqual(ours, plain)

    def test_without_the_package_it_says_how_to_get_it(self):
        ran = subprocess.run([TPCC, "chat", "run"], env={"PATH": "/absent"}, capture_output=True, text=True)
        self.assertEqual(ran.returncode, 3)
        self.assertIn("pip install", ran.stderr)


class Tuning(unittest.TestCase):
    def test_how_it_runs_does_not_change_the_losses(self):
        turns = [{"role": role, "content": "a rank " * 3} for role in ("user", "assistant") * 2]
        weighed = [{"messages": [*turns[:3], turns[3] | {"weight": weight}]} for weight in (0, 0.5, 3)]
        Path("mixed.jsonl").write_text(Path("chats.jsonl").read_text() + "\n".join(map(json.dumps, weighed)))
        losses = []
        meshes = ["--fsdp 2", "--ranks 2", "--pp 2"] if shutil.which("mpirun") else []
        for how in ["", "--micro-batches 3 --recompute all", *meshes]:
            command(
                f"{TUNE} --data mixed.jsonl --eval-share 0.2 --epochs 1 --lr 0.01 "
                f"--log how.jsonl --overwrite -o how {how}"
            )
            losses.append(logged("how.jsonl") + logged("how.jsonl", "eval_loss"))
        for other in losses[1:]:
            np.testing.assert_allclose(other, losses[0], rtol=1e-4)

    def test_it_recomputes_no_more_than_it_must(self):
        make_base("deep", layers=8)
        write_rows("long.jsonl", [{"prompt": "a", "completion": "a rank " * 200}])

        def planned(flags):
            words = f"tune deep --data long.jsonl --steps 1 --threads 1 --overwrite -o fitted {flags}"
            said = subprocess.run([TPCC, *words.split()], capture_output=True, text=True, check=True).stderr
            return re.search(r"recompute (\S+),", said)[1], float(re.search(r"(\S+) MiB at most", said)[1])

        (_, most), (_, least) = planned(""), planned("--recompute all")
        limit = (most + least) / 2
        recompute, taken = planned(f"--memory-limit {int(limit * 1024)}K")
        self.assertIn(recompute, ["1/4", "1/2", "3/4"])
        self.assertLessEqual(taken, limit)

    def test_a_signal_saves_and_resuming_needs_nothing_said_twice(self):
        words = f"{TUNE} --lora all-linear --lr 0.02 --schedule constant --warmup 3".split()
        running = subprocess.Popen(
            [TPCC, *words, "--steps=1000000", "--log=cut.jsonl", "--quiet", "-o", "cut"],
            stderr=subprocess.PIPE,
        )
        while running.poll() is None and not (
            Path("cut.jsonl").exists() and Path("cut.jsonl").stat().st_size
        ):
            time.sleep(0.01)
        running.send_signal(signal.SIGTERM)
        self.assertIn(b"saved at step", running.communicate()[1])
        self.assertEqual(running.returncode, 75)
        steps = len(logged("cut.jsonl")) + 3
        command(f"tune cut --resume --steps {steps}")
        command(" ".join(words), f"--steps={steps}", "--log=whole.jsonl", "-o", "whole")
        self.assertEqual(logged("cut.jsonl"), logged("whole.jsonl"))
        write_rows("others.jsonl", [{"prompt": "a", "completion": "b"}] * 4)
        self.assertIn("other tokens", command("tune cut --resume --data others.jsonl", status=2))

    def test_a_new_token_and_template_travel_with_the_run(self):
        Path("chat.jinja").write_text(TEMPLATE.replace("<|end|>", "<|over|>"))
        more = "--template chat.jinja --add-token <|over|> --lora all-linear --steps 150 --lr 0.02"
        command(f"{TUNE} {more} -o grown")
        reply = json.loads(command("chat grown --json --prompt", "each op"))
        self.assertEqual((reply["text"], reply["tokens"][-1]), ("one kernel", SIZE))
        command("export grown --format hf --type f32 -o grown-hf")
        self.assertEqual(in_transformers(load("grown-hf"), "grown-hf", "each op"), reply["tokens"])
        command("export grown --format peft -o grown-peft")
        base = load("base")
        base.resize_token_embeddings(SIZE + 1)
        self.assertEqual(
            in_transformers(peft.PeftModel.from_pretrained(base, "grown-peft"), "grown-peft", "each op"),
            reply["tokens"],
        )

    def test_a_later_run_starts_from_just_what_the_earlier_one_trained(self):
        quick = "--data chats.jsonl --steps 2 --lr 0.02 --warmup 0 --autocast none"
        command(f"tune base {quick} --freeze *mlp* -o first")
        command(f"tune first {quick} --lora all-linear --log chained.jsonl -o second")
        self.assertTrue(all(matrix.any() for matrix in load_file("second/model.safetensors").values()))
        command("export first --format hf --type f32 -o first-hf")
        command(f"tune first-hf {quick} --lora all-linear --log exported.jsonl -o third")
        np.testing.assert_allclose(logged("chained.jsonl"), logged("exported.jsonl"), rtol=1e-6)
        command("export second --format peft -o second-peft")
        command(f"tune base --weights second-peft {quick} --steps 0 -o fourth")
        self.assertEqual(
            *(command(f"chat {run} --json --max-tokens 9 --prompt a") for run in ("second", "fourth"))
        )

    def test_preview_marks_the_targets(self):
        self.assertIn("<|assistant|>« the plan<|end|>»", command(f"{TUNE} --preview 1"))

    def test_refusals(self):
        for more, status, message in (
            ("-o run", 2, "already holds a run"),
            ("-o base --overwrite", 2, "would replace the model"),
            ("-o new --log chats.jsonl", 2, "which is an input"),
            ("-o new -D T=8", 2, "-D only for dropout and beta"),
            ("-o new --loss dpo", 2, "chats.jsonl:1: --loss dpo needs"),
            ("-o new --memory-limit 100K", 3, "out of memory"),
        ):
            self.assertIn(message, command(f"{TUNE} {more}", status=status))
        self.assertFalse(Path("new").exists())


if __name__ == "__main__":
    unittest.main()
