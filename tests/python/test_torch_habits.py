"""PyTorch's ways of giving data, a loss and an optimizer, each against PyTorch's own training loop."""

import copy
import json
import shutil
import unittest

import torch
import tpcc
from exporting import ExportCase, Function
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, IterableDataset, TensorDataset


class Endless(IterableDataset):
    def __init__(self, x, y):
        self.x, self.y = x, y

    def __iter__(self):
        while True:
            yield from zip(self.x, self.y, strict=True)


class Shared(IterableDataset):
    """Each worker has every other row."""

    def __init__(self, x, y):
        self.rows = list(zip(x, y, strict=True))

    def __len__(self):
        return len(self.rows)

    def __iter__(self):
        return iter(self.rows[torch.utils.data.get_worker_info().id :: 2])


def optimizers_of(module):
    groups = [{"params": [module[0].bias], "lr": 0.1}, {"params": module[1].parameters(), "nesterov": True}]
    return [
        torch.optim.SGD(groups, lr=0.05, momentum=0.9, weight_decay=0.1),
        torch.optim.RMSprop([module[0].weight, module[3].weight], centered=True),
    ]


class Habits(ExportCase):
    def exported(self, module, example, **keywords):
        tpcc.from_torch(module, example, self.folder, **keywords)
        return json.loads((self.folder / "model.json").read_text())

    def opened(self, **flags):
        return self.enterContext(tpcc.compile(self.folder, threads=1, **flags))

    def test_a_whole_loop(self):
        """Classes are on axis 1, the last batch is short, and the last bias is in no optimizer."""
        module = nn.Sequential(nn.Conv1d(2, 4, 1), nn.BatchNorm1d(4), nn.Tanh(), nn.Conv1d(4, 3, 1))
        criterion = nn.CrossEntropyLoss(weight=torch.tensor([1.0, 2, 3]), label_smoothing=0.1)
        data = TensorDataset(torch.randn(10, 2, 5), torch.randint(3, (10, 5)))
        model = self.exported(module, data[:4][0], loss=criterion, optimizer=optimizers_of(module))
        self.assertEqual((list(model["inputs"]), model["outputs"]), (["input", "targets"], ["output"]))

        def loader():
            return DataLoader(data, batch_size=4, shuffle=True, generator=torch.Generator().manual_seed(1))

        wanted, batches, losses = copy.deepcopy(module), loader(), []
        optimizers = optimizers_of(wanted)
        for x, y in [*batches, *batches]:
            wanted.zero_grad()
            (loss := criterion(wanted(x), y)).backward()
            losses.append(loss.item())
            for optimizer in optimizers:
                optimizer.step()
        held_out = criterion(wanted.eval()(data.tensors[0]), data.tensors[1]).item()

        for mesh in ({}, {"fsdp": 2}) if shutil.which("mpirun") else ({},):
            trained, back = self.opened(**mesh), copy.deepcopy(module)
            history = trained.fit(loader(), epochs=2, validation=DataLoader(data, batch_size=10))
            torch.testing.assert_close(history["step_loss"], losses, rtol=1e-4, atol=0)
            self.assertAlmostEqual(
                history["loss"][1], (4 * losses[3] + 4 * losses[4] + 2 * losses[5]) / 10, 4
            )
            self.assertAlmostEqual(history["val_loss"][-1], held_out, 4)
            self.assertAlmostEqual(trained.evaluate(DataLoader(data, batch_size=10))["loss"], held_out, 4)
            tpcc.to_torch(trained, back)
            torch.testing.assert_close(back.state_dict(), wanted.state_dict(), rtol=1e-3, atol=1e-5)
            with self.assertRaises(ZeroDivisionError):
                trained.fit(DataLoader(data, collate_fn=lambda _: 1 / 0))

    def test_a_loss_that_squeezes_takes_flat_targets_and_no_batch_is_dropped(self):
        module, x, y = nn.Linear(3, 1), torch.randn(12, 3), torch.randn(12)
        self.exported(module, x, loss=lambda a, b: ((a[:, 0] - b) ** 2).mean(), check=False)
        model = self.opened()
        self.assertAlmostEqual(
            model.evaluate(x, y)["loss"], functional.mse_loss(module(x)[:, 0], y).item(), 5
        )
        loader = DataLoader(Shared(x, y), batch_size=4, num_workers=2)
        self.assertEqual((len(loader), len(model.fit(loader)["step_loss"])), (3, 4))

    def test_a_draw_that_eval_would_stop_is_warned_of(self):
        with self.assertWarnsRegex(UserWarning, "draws of 1 stop in PyTorch's eval"):
            self.exported(nn.Sequential(nn.Linear(3, 3), nn.AlphaDropout()), torch.randn(4, 3), check=False)

    def test_loaders_resume_and_may_have_no_length(self):
        module, x, y = nn.Linear(3, 2), torch.randn(6, 3), torch.randn(6, 2)
        self.exported(module, x, loss=lambda a, b: (a - b).abs().mean(), train={"lr": 0.1}, check=False)
        loader, run = DataLoader(TensorDataset(x, y), batch_size=2), self.folder / "run"
        unbroken = self.opened().fit(loader, steps=5)["step_loss"]
        self.opened().fit(loader, steps=2, folder=run)
        self.assertEqual(
            self.opened().fit(loader, steps=5, folder=run, resume=True)["step_loss"], unbroken[2:]
        )
        model = self.opened()
        self.assertEqual(model.fit(DataLoader(Endless(x, y), batch_size=2), steps=5)["step_loss"], unbroken)
        with self.assertRaisesRegex(tpcc.BadInputError, "its own batch size"):
            model.fit(loader, batch_size=3)
        for other, cause in ((nn.Linear(3, 3), r"\[2, 3\] in the model"), (nn.Tanh(), "no parameter")):
            with self.assertRaisesRegex(tpcc.BadInputError, cause):
                tpcc.to_torch(model, other)

    def test_targets_suit_the_loss(self):
        module, x = nn.Linear(4, 5), torch.randn(2, 3, 4)
        cases = [
            ("cross_entropy", None, [2, 3], "i32"),
            (functional.cross_entropy, None, [2, 5], "i64"),
            (lambda y, t: functional.cross_entropy(y.flatten(0, 1), t.flatten()), None, [2, 3], "i64"),
            (nn.CrossEntropyLoss(), torch.rand(2, 3, 5), [2, 3, 5], "f32"),
        ]
        for loss, targets, shape, dtype in cases:
            model = self.exported(module, x, loss=loss, targets=targets, check=False)
            got = model["inputs"]["targets"]
            sizes = {name: model["dims"].get(size, size) for name, size in model["dims"].items()}
            self.assertEqual([sizes.get(size, size) for size in got["shape"]], shape)
            self.assertEqual(got["dtype"], dtype)

    def test_static_sizes(self):
        module, x = Function(lambda m, x: (x * m.w).sum(), w=2.0), torch.randn(2, 3, 4)
        for static, shape in ((True, ["B", 3, 4]), ({"x": [0]}, [2, "T", 4])):
            self.assertEqual(
                self.exported(module, x, static=static, check=False)["inputs"]["x"]["shape"], shape
            )
        self.assertFalse(module._forward_pre_hooks)
        with self.assertRaisesRegex(tpcc.BadInputError, "the inputs are x"):
            self.exported(module, x, static={"y": 1})

    def test_each_field_of_an_optimizer_is_used_or_named(self):
        module = nn.Linear(3, 2)

        def train_of(optimizer, **keywords):
            x = torch.ones(2, 3)
            return self.exported(module, x, loss="mse_loss", optimizer=optimizer, check=False, **keywords)[
                "train"
            ]

        adamw = torch.optim.AdamW([{"params": module.bias, "tag": 1}], lr=0.5)
        torch.optim.lr_scheduler.LinearLR(adamw)
        with self.assertWarnsRegex(UserWarning, "not used: tag"):
            train = train_of([adamw, torch.optim.Muon([module.weight])], train={"clip_norm": 1})
        self.assertEqual((train["lr"], train["clip_norm"], train["groups"][0]["match"]), (0.5, 1, ["weight"]))
        self.assertEqual(self.opened().trainable, ["weight", "bias"])
        for optimizer, cause in (
            (torch.optim.Adam(module.parameters(), maximize=True), "maximize"),
            (torch.optim.Adadelta(module.parameters()), "Adadelta"),
            (torch.optim.SGD(nn.Linear(1, 1).parameters()), "the module's own"),
        ):
            with self.assertRaisesRegex(tpcc.Error, cause):
                train_of(optimizer)


if __name__ == "__main__":
    unittest.main()
