"""Each optimizer against torch.optim, alone and on meshes, and through a checkpoint."""

import contextlib
import json
import shutil
import subprocess
import tempfile
import unittest
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch.optim import SGD, Adagrad, Adam, AdamW, Muon, RMSprop
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

TPCC = Path(__file__).resolve().parents[2] / "build" / "tpcc"
ROWS, WIDTH, INNER, STEPS = 48, 10, 14, 6
MESHES = ("--fsdp 3", "--tp 2")


class Lion(torch.optim.Optimizer):
    """As its paper gives it."""

    def __init__(self, params, lr=1e-4, betas=(0.9, 0.99), weight_decay=0):
        super().__init__(params, {"lr": lr, "betas": betas, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for p in group["params"]:
                mean = self.state[p].setdefault("exp_avg", torch.zeros_like(p))
                direction = torch.lerp(p.grad, mean, group["betas"][0]).sign()
                p -= group["lr"] * (direction + group["weight_decay"] * p)
                mean.lerp_(p.grad, 1 - group["betas"][1])


CLASSES = {c.__name__.lower(): c for c in (SGD, Adam, AdamW, RMSprop, Adagrad, Lion, Muon)}
# Each trains one matrix. The first of each optimizer has only its defaults.
GROUPS = [
    {"optimizer": "sgd"},
    {"optimizer": "sgd", "lr": 0.1, "momentum": 0.9, "dampening": 0.3, "weight_decay": 0.1},
    {"optimizer": "sgd", "lr": 0.1, "momentum": 0.8, "nesterov": True},
    {"optimizer": "adam"},
    {"optimizer": "adam", "lr": 0.01, "betas": [0, 0.5], "amsgrad": True, "weight_decay": 0.1},
    {"optimizer": "rmsprop"},
    {"optimizer": "rmsprop", "alpha": 0.8, "momentum": 0.5, "centered": True, "weight_decay": 0.1},
    {"optimizer": "adagrad"},
    {"optimizer": "adagrad", "lr_decay": 0.5, "initial_accumulator_value": 0.1, "weight_decay": 0.1},
    {"optimizer": "lion"},
    {"optimizer": "lion", "lr": 0.003, "betas": [0.5, 0.8], "weight_decay": 0.5},
    {"optimizer": "muon"},
    {"optimizer": "muon", "lr": 0.02, "momentum": 0.8},
    {"optimizer": "muon", "nesterov": False, "ns_steps": 3, "adjust_lr_fn": "match_rms_adamw"},
    {"optimizer": "muon", "ns_coefficients": [1.5, -0.5, 0], "weight_decay": 0},
    {"optimizer": "adamw", "eps": 1e-4},
]
OWN = {"lr": 0.002, "weight_decay": 0.2}  # of the biases, and what the last group starts from


class Network(torch.nn.Module):
    def __init__(self):
        super().__init__()
        sizes = [(WIDTH, INNER), (INNER, WIDTH)] * (len(GROUPS) // 2)
        self.layers = torch.nn.ModuleList(torch.nn.Linear(*size) for size in sizes)

    def forward(self, x):
        for up, down in zip(self.layers[::2], self.layers[1::2], strict=True):
            x = x + down(up(x).tanh())
        return x


def model_file(train):
    nodes = []
    for i in range(0, len(GROUPS), 2):
        nodes += [
            {"out": "h", "op": "Linear", "name": f"layers.{i}", "in": ["x"], "Out": INNER},
            {"out": "h", "op": "tanh", "in": ["h"]},
            {"out": "h", "op": "Linear", "name": f"layers.{i + 1}", "in": ["h"], "Out": WIDTH},
            {"out": "x", "op": "add", "in": ["x", "h"]},
        ]
    return {
        "tpcc": 1,
        "include": ["std/nn"],
        "dims": {"B": ROWS},
        "batch": "B",
        "inputs": {"x": {"shape": ["B", WIDTH]}, "y": {"shape": ["B", WIDTH]}},
        "nodes": [*nodes, {"out": "loss", "op": "mse_loss", "in": ["x", "y"]}],
        "loss": "loss",
        "train": train,
    }


def optimizers_of(network):
    made = [AdamW([layer.bias for layer in network.layers], **OWN)]
    for layer, group in zip(network.layers, GROUPS, strict=True):
        settings = (OWN if group["optimizer"] == "adamw" else {}) | group
        if "betas" in settings:
            settings["betas"] = tuple(map(float, settings["betas"]))
        made.append(CLASSES[settings.pop("optimizer")]([layer.weight], **settings))
    return made


def tpcc(words):
    done = subprocess.run([TPCC, *words.split()], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return done.stdout


def train(folder, flags="", steps=STEPS):
    tpcc(
        f"train m.json --weights first.safetensors --data data.safetensors --no-shuffle --threads 1 "
        f"--lr {2 * OWN['lr']} --steps {steps} -o {folder} {flags}"
    )


class Optimizers(unittest.TestCase):
    """--lr doubles every rate, and the first steps warm up."""

    @classmethod
    def setUpClass(cls):
        cls.enterClassContext(contextlib.chdir(cls.enterClassContext(tempfile.TemporaryDirectory())))
        torch.manual_seed(0)
        network, x, y = Network(), torch.randn(ROWS, WIDTH), torch.randn(ROWS, WIDTH)
        cls.first = {name: p.detach().clone() for name, p in network.named_parameters()}
        save_file(cls.first, "first.safetensors")
        save_file({"x": x, "y": y}, "data.safetensors")
        groups = [{"match": [f"layers.{i}.weight"]} | group for i, group in enumerate(GROUPS)]
        settings = OWN | {"groups": groups, "clip_norm": 2, "warmup": 2, "ema": 0.7}
        Path("m.json").write_text(json.dumps(model_file(settings)))

        optimizers = optimizers_of(network)
        schedules = [torch.optim.lr_scheduler.LambdaLR(o, lambda done: min(done + 1, 2)) for o in optimizers]
        cls.average = AveragedModel(network, multi_avg_fn=get_ema_multi_avg_fn(0.7))
        for _ in range(STEPS):
            network.zero_grad()
            torch.nn.functional.mse_loss(network(x), y).backward()
            torch.nn.utils.clip_grad_norm_(network.parameters(), 2)
            for stepped in optimizers + schedules:
                stepped.step()
            cls.average.update_parameters(network)
        cls.network, cls.optimizers = network, optimizers
        cls.average_loss = torch.nn.functional.mse_loss(cls.average(x), y).item()
        train("alone")

    def expect_moves_of(self, network, file):
        saved = load_file(file)
        for name, wanted in network.named_parameters():
            group = GROUPS[int(name.split(".")[1])] if name.endswith("weight") else OWN
            error = (saved[name] - wanted).norm() / (wanted - self.first[name]).norm()
            # Muon rounds to bf16, where one last bit that differs soon spreads.
            self.assertLess(error.item(), 2e-2 if group.get("optimizer") == "muon" else 2e-3, (name, group))

    def expect_torchs_run(self, folder):
        self.expect_moves_of(self.network, f"{folder}/model.safetensors")
        self.expect_moves_of(self.average.module, f"{folder}/ema/model.safetensors")

    def expect_to_resume(self, unbroken, flags):
        train(f"{unbroken}-resumed", flags, steps=1)
        train(f"{unbroken}-resumed", f"{flags} --resume")
        wanted, got = (
            load_file(f"{run}/checkpoint.safetensors") for run in (unbroken, f"{unbroken}-resumed")
        )
        torch.testing.assert_close(got, wanted, rtol=0, atol=0)

    def test_alone(self):
        self.expect_torchs_run("alone")
        self.expect_to_resume("alone", "")

    def test_state_has_torchs_names_and_values(self):
        names = {p: name for name, p in self.network.named_parameters()}
        wanted = {
            f"{kind}/{names[p]}": value
            for optimizer in self.optimizers
            for p, state in optimizer.state.items()
            for kind, value in state.items()
            if kind != "step"
        }
        saved = load_file("alone/checkpoint.safetensors")
        self.assertEqual({key for key in saved if not key.startswith(("param/", "weight_ema/"))}, set(wanted))
        for key, value in wanted.items():
            self.assertLess(((saved[key] - value).norm() / value.norm()).item(), 2e-3, key)

    @unittest.skipUnless(shutil.which("mpirun"), "there is no mpirun")
    def test_on_meshes(self):
        for i, mesh in enumerate(MESHES):
            with self.subTest(mesh):
                train(f"mesh{i}", f"{mesh} --eval-data data.safetensors --eval-ema --log log{i}.jsonl")
                self.expect_torchs_run(f"mesh{i}")
                self.expect_to_resume(f"mesh{i}", mesh)
                last = json.loads(Path(f"log{i}.jsonl").read_text().splitlines()[-1])
                self.assertAlmostEqual(last["eval_loss"] / self.average_loss, 1, delta=1e-3)


if __name__ == "__main__":
    unittest.main()
