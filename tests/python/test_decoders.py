"""Decoders from transformers: exported ones generate, and imported ones take position_ids."""

import tempfile
import unittest
from pathlib import Path

import numpy as np
import torch
import tpcc
import transformers

SIZES = {
    "vocab_size": 50,
    "hidden_size": 16,
    "intermediate_size": 20,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 6,
    "initializer_range": 0.4,
    "pad_token_id": 0,
    "use_cache": False,
}


def random_decoder(model_type, attention="sdpa", **settings):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **SIZES, **settings)
    module = transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention).eval()
    module.generation_config.eos_token_id = None
    return module


class Decoders(unittest.TestCase):
    def setUp(self):
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))

    def expect_same_tokens(self, module, *more_inputs):
        """There are enough to go round a window's ring."""
        ids, prompt = torch.randint(50, (2, 9)), torch.tensor([[3, 4, 5]])
        example = {"input_ids": ids} | {name: torch.ones_like(ids) for name in more_inputs}
        with tpcc.compile(tpcc.from_torch(module, example, self.folder)) as model:
            got = model.sample(prompt.tolist(), 150)[0].tokens
        want = module.generate(
            prompt,
            attention_mask=torch.ones_like(prompt),
            max_new_tokens=150,
            do_sample=False,
            use_cache=True,
        )
        self.assertEqual(list(got), want[0, 3:].tolist())

    def test_exported_llama_generates(self):
        self.expect_same_tokens(random_decoder("llama"), "labels")

    def test_exported_qwen3_generates_without_its_padding_mask(self):
        self.expect_same_tokens(random_decoder("qwen3", "eager"), "attention_mask")

    def test_exported_gemma3_generates_past_its_window(self):
        self.expect_same_tokens(
            random_decoder("gemma3_text", "eager", sliding_window=5, sliding_window_pattern=2)
        )

    def test_exported_gemma2_generates_with_its_soft_cap(self):
        self.expect_same_tokens(
            random_decoder("gemma2", "eager", sliding_window=5, attn_logit_softcapping=2.0)
        )

    def test_position_ids_are_optional_and_given_by_name(self):
        random_decoder("qwen3").save_pretrained(self.folder)
        ids, targets = np.random.default_rng(0).integers(50, size=(2, 4, 6))
        packed = {
            "input_ids": ids.reshape(2, 12),
            "targets": targets.reshape(2, 12),
            "position_ids": np.tile(np.arange(6), (2, 2)),
        }
        with tpcc.compile(self.folder) as model:
            self.assertEqual(
                (model.inputs, model.optional_inputs), (["input_ids", "targets"], ["position_ids"])
            )
            alone = model.run(ids, targets)["loss"]
            np.testing.assert_allclose(model.run(**packed)["loss"], alone, rtol=1e-5)
            np.testing.assert_allclose(model.evaluate(**packed, batch_size=1)["loss"], alone, rtol=1e-5)
            self.assertEqual(model.run(ids, targets, position_ids=None)["loss"], alone)
            np.testing.assert_allclose(model.fit(**packed, steps=1)["loss"][0], alone, rtol=1e-5)
