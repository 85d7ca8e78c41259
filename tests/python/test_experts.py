"""Experts and hybrids from Python: quantised files, the balancing loss, tune, export and from_torch."""

import contextlib
import json
import os
import sys
import tempfile
import unittest
from pathlib import Path

import numpy as np
import peft
import torch
import tpcc
import transformers
from compare_transformers import load_model
from family_variants import SIZES, VARIANTS
from import_variants import save_checkpoint
from made_tokenizers import SIZE, save_tokenizer
from safetensors.torch import load_file, save_file
from test_tune import command, in_transformers, write_rows
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

IDS = torch.randint(SIZES["vocab_size"], (2, 11), generator=torch.Generator().manual_seed(0))
TUNE = "--data chats.jsonl --batch-size 2 --threads 1 --autocast none --steps 2 --lr 0.05 --lora-rank 3"


def setUpModule():
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(1)
    unittest.enterModuleContext(contextlib.chdir(unittest.enterModuleContext(tempfile.TemporaryDirectory())))
    Path("bin").mkdir()
    Path("bin/tpcc-text").write_text(f'#!/bin/sh\nexec "{sys.executable}" -m tpcc "$@"\n')
    Path("bin/tpcc-text").chmod(0o755)
    os.environ["PATH"] = f"{Path('bin').resolve()}{os.pathsep}{os.environ['PATH']}"
    write_rows(
        "chats.jsonl", [{"prompt": "a graph", "completion": "the plan"}, {"prompt": "a", "completion": "b"}]
    )


def checkpoint(name, variant, **more):
    torch.manual_seed(0)
    config, options = VARIANTS[variant]
    Path(name).mkdir()
    save_tokenizer("llama2", name)
    save_checkpoint(Path(name), config | {"vocab_size": SIZE} | more, options | {"dtype": torch.float32})
    return Path(name)


def run(folder, *flags):
    save_file({"input_ids": IDS, "targets": IDS.roll(-1, 1)}, "ids.safetensors")
    command(f"import {folder} -o m.json")
    command(f"run m.json --weights {folder} --inputs ids.safetensors -o out.safetensors", *flags)
    return load_file("out.safetensors")


def requantize(folder, tensors, settings):
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": settings}, indent=2))


class Close(unittest.TestCase):
    def expect_close(self, got, want, tolerance=1e-4):
        got, want = torch.as_tensor(np.asarray(got)), want.detach()
        self.assertLess(float((got - want).norm() / want.norm()), tolerance)


class Exports(Close):
    def expect_exports_agree(self, base):
        """Returns the model that the hf export holds."""
        command(
            f"tune {base} {TUNE} --lora {'in_proj' if base.name == 'mamba2' else 'all-linear'} -o {base}-run"
        )
        command(f"export {base}-run --format hf --type f32 -o {base}-hf")
        command(f"merge {base}-run -o {base}-merged")
        tuned = load_model(Path(f"{base}-hf"))
        self.expect_close(load_model(Path(f"{base}-merged"))(IDS).logits.detach(), tuned(IDS).logits)
        reply = json.loads(command(f"chat {base}-run --json --max-tokens 12 --prompt", "a rank"))["tokens"]
        self.assertEqual(reply, in_transformers(tuned, f"{base}-hf", "a rank"))
        return tuned

    def test_each_family_tunes_chats_and_exports(self):
        for variant in ("mixtral", "qwen3-moe", "gpt-oss", "deepseek", "qwen3.5", "lfm2", "mamba2"):
            with self.subTest(variant):
                base = checkpoint(variant, variant)
                logits = self.expect_exports_agree(base)(IDS).logits
                command(f"export {base}-run --format peft -o {base}-peft")
                plain = load_model(base)
                self.assertGreater(float((plain(IDS).logits - logits).norm() / logits.norm()), 1e-2)
                self.expect_close(
                    peft.PeftModel.from_pretrained(plain, f"{base}-peft")(IDS).logits.detach(), logits
                )
                published = {name for file in base.glob("*.safetensors") for name in load_file(file)}
                self.assertEqual(load_file(f"{base}-hf/model.safetensors").keys(), published)

    def test_a_peft_export_has_what_changed_without_optimizer_state(self):
        base = checkpoint("biased", "deepseek")
        run(base)
        command(
            f"train m.json --weights {base} --data ids.safetensors -D B=2 --steps 2 -o moved",
            *["--lora", "self_attn", "-D", "bias_rate=0.1"],
        )
        command("export moved --format peft -o moved-peft")
        command("export moved --format hf --type f32 -o moved-hf")
        adapted = peft.PeftModel.from_pretrained(load_model(base), "moved-peft")
        self.expect_close(adapted(IDS).logits.detach(), load_model(Path("moved-hf"))(IDS).logits)

    def test_mxfp4_experts_are_widened(self):
        base = checkpoint("mxfp4", "gpt-oss", hidden_size=64, intermediate_size=32, num_hidden_layers=1)
        model, tensors = load_model(base), load_file(base / "model.safetensors")
        for name in [name for name in tensors if name.endswith(("gate_up_proj", "down_proj"))]:
            experts, inputs, outputs = tensors.pop(name).shape
            blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
            scales = torch.randint(121, 125, blocks.shape[:-1], dtype=torch.uint8)
            tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
            model.get_parameter(name).data = convert_moe_packed_tensors(blocks, scales).float()
        requantize(base, tensors, {"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]})
        self.expect_close(run(base)["logits"], model(IDS).logits)
        self.expect_exports_agree(base)

    def test_fp8_weights_are_scaled_by_squares(self):
        base = checkpoint(
            "fp8", "deepseek", moe_intermediate_size=130, first_k_dense_replace=0, num_hidden_layers=1
        )
        tensors, quantized = load_file(base / "model.safetensors"), {}
        for name in [name for name in tensors if name.endswith("_proj.weight")]:
            values = tensors[name].to(torch.float8_e4m3fn)
            scales = torch.rand([-(-size // 128) for size in values.shape]) + 0.5
            spread = scales.repeat_interleave(128, 0).repeat_interleave(128, 1)
            tensors[name] = values.float() * spread[: len(values), : values.shape[1]]
            quantized |= {name: values, f"{name}_scale_inv": scales}
        save_file(tensors, base / "model.safetensors", {"format": "pt"})
        wanted = load_model(base)(IDS).logits
        requantize(base, tensors | quantized, {"quant_method": "fp8", "weight_block_size": [128, 128]})
        self.expect_close(run(base)["logits"], wanted)
        self.expect_exports_agree(base)


class Training(Close):
    def test_an_absent_expert_matrix_is_named(self):
        base = checkpoint("holed", "qwen3-moe")
        tensors = load_file(base / "model.safetensors")
        absent = next(name for name in tensors if name.endswith("experts.2.up_proj.weight"))
        del tensors[absent]
        save_file(tensors, base / "model.safetensors", {"format": "pt"})
        with self.assertRaisesRegex(tpcc.BadInputError, f"lacks '{absent}'"):
            tpcc.compile(base, weights=base)

    def test_the_balancing_loss_is_that_of_transformers(self):
        base = checkpoint("balanced", "mixtral", output_router_logits=True, router_aux_loss_coef=0.7)
        got, model = run(base, "--grads"), load_model(base)
        result = model(IDS)
        text_loss = torch.nn.functional.cross_entropy(result.logits.flatten(0, 1), IDS.roll(-1, 1).flatten())
        loss = text_loss + 0.7 * result.aux_loss
        loss.backward()
        self.expect_close(got["loss"], loss)
        router = "model.layers.0.mlp.gate.weight"
        self.expect_close(got[f"grad.{router}"], model.get_parameter(router).grad)

    def test_tune_takes_a_balanced_batch_whole(self):
        write_rows("long.jsonl", [{"prompt": "a", "completion": " a b" * 300}] * 8)
        base = checkpoint("whole", "mixtral", num_hidden_layers=1, max_position_embeddings=4096)
        command(f"tune {base} --data long.jsonl --lora self_attn --steps 1 -D balance=0.01 -o whole-run")
        self.assertTrue(Path("whole-run/model.safetensors").exists())

    def test_the_usual_lora_names_reach_the_experts(self):
        base = checkpoint("named", "deepseek")
        gradients = run(base, "--grads", "--lora", "gate_proj", "--lora", "up_proj")
        self.assertTrue(any("experts.gate_up_proj.lora_B" in name for name in gradients))


class FromTorch(Close):
    def test_the_layers_become_tpccs_own_ops(self):
        for variant, op in (
            ("mixtral", "mix_experts"),
            ("gpt-oss", "mix_experts"),
            ("deepseek", "mix_experts"),
            ("qwen3.5", "gated_recurrence"),
            ("mamba2", "gated_recurrence"),
            ("lfm2", "causal_conv1d"),
        ):
            with self.subTest(variant):
                model = transformers.AutoModelForCausalLM.from_pretrained(
                    checkpoint(f"torch-{variant}", variant)
                )
                folder = tpcc.from_torch(model, {"input_ids": IDS, "labels": IDS}, f"exported-{variant}")
                self.assertIn(f'"op": "{op}"', (folder / "model.json").read_text())
                longer = IDS.repeat(2, 7)[:3]
                model.set_experts_implementation("eager")
                with tpcc.compile(folder) as compiled:
                    got = compiled.run({"input_ids": longer, "labels": longer})["logits"]
                self.expect_close(got, model(longer).logits)
