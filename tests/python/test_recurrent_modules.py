"""std/recurrent, against PyTorch's modules."""

import json

import numpy as np
import torch
import tpcc
from exporting import ExportCase
from safetensors.torch import save_file
from torch import nn
from torch.utils._pytree import tree_leaves


class Library(ExportCase):
    def compiled_module(self, layer, results, **settings):
        """On the layer's own state_dict."""
        states = results[1:]
        call = {
            "out": results,
            "op": type(layer).__name__,
            "name": "",
            "in": ["x", *(f"{s}0" for s in states)],
        }
        shapes = {"x": [5, 3, 2]} | {f"{s}0": [4, 3, 6] for s in states}
        model = {
            "tpcc": 1,
            "include": ["std/recurrent"],
            "inputs": {name: {"shape": shape} for name, shape in shapes.items()},
            "nodes": [call | {"Hidden": 6, "Layers": 2, "bidirectional": True} | settings],
            "outputs": results,
        }
        self.folder.mkdir(exist_ok=True)
        (self.folder / "model.json").write_text(json.dumps(model))
        save_file(layer.state_dict(), self.folder / "model.safetensors")
        return self.enterContext(tpcc.compile(self.folder))

    def test_modules_have_pytorchs_names_and_results(self):
        x, h, c = torch.randn(5, 3, 2), torch.randn(4, 3, 6), torch.randn(4, 3, 6)
        for layer, states, settings in (
            (nn.LSTM(2, 6, 2, bidirectional=True), (h, c), {}),
            (nn.GRU(2, 6, 2, bidirectional=True), h, {}),
            (nn.RNN(2, 6, 2, "relu", bias=False, bidirectional=True), h, {"relu": True, "bias": False}),
        ):
            with self.subTest(layer):
                wanted = dict(zip("yhc", tree_leaves(layer(x, states)), strict=False))
                model = self.compiled_module(layer, list(wanted), **settings)
                self.assertEqual(model.parameters, list(layer.state_dict()))
                got = model.run(x, *tree_leaves(states))
                for name, want in wanted.items():
                    np.testing.assert_allclose(got[name], want.detach(), atol=1e-5)
