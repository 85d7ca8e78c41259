"""--quantize against the gguf package's blocks, and against PyTorch on the same rounded weights."""

import contextlib
import ctypes
import subprocess
import tempfile
import unittest
from pathlib import Path

import gguf
import numpy as np
import peft
import torch
import tpcc
import transformers

ROOT = Path(__file__).resolve().parents[2]
KINDS = {name: gguf.GGMLQuantizationType[name.upper()] for name in ("bf16", "q8_0", "q4_0")}
ADAPTED = ["q_proj", "v_proj", "down_proj"]


def rounded(matrix, name):
    return gguf.dequantize(gguf.quantize(matrix, KINDS[name]), KINDS[name])


def hard_blocks():
    """Every scale that f16 can and cannot hold, exact ties, opposite extremes and zeros."""
    random = np.random.default_rng(0)
    scaled = random.standard_normal((4000, 32)) * 10.0 ** random.uniform(-12, 4, (4000, 1))
    ties = random.integers(-254, 255, (2000, 32)) / 2
    ties[:, 7] = 127
    sixteenths = random.integers(-16, 17, (2000, 32)) / 2
    return np.concatenate([scaled, ties, sixteenths, np.zeros((1, 32)), -np.zeros((1, 32))]).astype(
        np.float32
    )


class Quantize(unittest.TestCase):
    def setUp(self):
        self.enterContext(contextlib.chdir(self.enterContext(tempfile.TemporaryDirectory())))

    def test_blocks_equal_the_gguf_packages_byte_for_byte(self):
        sources = [ROOT / "model" / name for name in ("blocks.c", "halves.c")]
        compiler = ["cc", "-std=c11", "-O2", "-shared", "-fPIC", f"-I{ROOT}"]
        subprocess.run([*compiler, *sources, "-lm", "-o", "blocks.so"], check=True)
        library, blocks = ctypes.CDLL(Path("blocks.so").absolute()), hard_blocks()
        for name, pack in (("q8_0", library.pack_q8), ("q4_0", library.pack_q4)):
            want = gguf.quantize(blocks, KINDS[name])
            got = np.zeros_like(want)
            for block, values in zip(got, blocks, strict=True):
                pack(block.ctypes, values.ctypes)
            np.testing.assert_array_equal(got, want, name)

    def test_loss_and_adapter_gradients_match_peft_on_the_rounded_weights(self):
        torch.manual_seed(0)
        config = transformers.LlamaConfig(
            vocab_size=101,
            hidden_size=96,
            intermediate_size=160,
            num_hidden_layers=2,
            num_attention_heads=3,
            num_key_value_heads=1,
            initializer_range=0.1,
        )
        transformers.LlamaForCausalLM(config).to(torch.bfloat16).save_pretrained("base")
        ids, targets = torch.randint(101, (2, 3, 17))
        for name in KINDS:
            with self.subTest(name), tpcc.compile("base", lora=ADAPTED, quantize=name, threads=1) as model:
                base = transformers.LlamaForCausalLM.from_pretrained("base", dtype=torch.float64)
                for key, weight in base.named_parameters():
                    if weight.ndim == 2:
                        weight.data.copy_(torch.tensor(rounded(weight.detach().float().numpy(), name)))
                        np.testing.assert_array_equal(model.read(key), weight.detach(), key)
                settings = peft.LoraConfig(
                    r=8, lora_alpha=16, target_modules=ADAPTED, init_lora_weights=False
                )
                peft.inject_adapter_in_model(settings, base)
                adapters = {
                    key.replace(".default", ""): weight
                    for key, weight in base.named_parameters()
                    if weight.requires_grad
                }
                for key, weight in adapters.items():
                    model.write(key, weight.detach().float())
                loss = torch.nn.functional.cross_entropy(base(ids).logits.flatten(0, 1), targets.flatten())
                loss.backward()
                want = {"loss": loss.detach()} | {
                    f"grad.{key}": weight.grad for key, weight in adapters.items()
                }
                got = model.run(input_ids=ids, targets=targets, outputs=list(want))
                self.assertEqual(len(want), 13)
                for key, value in want.items():
                    self.assertLess((torch.tensor(got[key]) - value).norm() / value.norm(), 1e-5, key)

                model.save(name)
                with tpcc.compile(name, threads=1) as saved:
                    again = saved.run(input_ids=ids, targets=targets, outputs=["loss"])
                np.testing.assert_allclose(again["loss"], got["loss"], rtol=1e-6)
