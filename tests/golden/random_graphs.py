#!/usr/bin/env python3
"""Hold tpcc against its f64 interpreter and PyTorch on random graphs: results, gradients and an update.

    random_graphs.py TPCC [--first SEED] [--count N] [--keep DIR] [--divide | --no-kernels]
                          [--masks] [--jobs N]

The values that a graph outputs, and its thread count, vary with the seed, and so do fusion and the reuse of
memory. With --divide, each graph gets a batch dim and one of several meshes. With --no-kernels it gets a
mesh that is drawn from all the axes, and its ranks' graphs are interpreted, which is many times as quick.
A failing graph is shrunk and kept in DIR, in the layout of cases/.
Needs torch, safetensors and, beside TPCC, tpcc-interpret.
"""

import argparse
import copy
import json
import math
import multiprocessing
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import reference
import torch
from graph_grower import Graph
from safetensors.torch import load_file, save_file

DIVISIONS = [
    "--fsdp 2",
    "--tp 2",
    "--fsdp 3 --recompute all",
    "--micro-batches 3",
    "--fsdp 2 --tp 2",
    "--tp 3",
    "--dp 2 --fsdp 2",
    "--dp 2 --micro-batches 2",
    "--cp 2",
    "--pp 2",
    "--cp 3 --recompute 1/2",
    "--pp 3 --micro-batches 2",
    "--cp 2 --tp 2",
    "--pp 2 --fsdp 2",
    "--pp 2 --cp 2",
    "--ranks 3",
    "--dp 2 --cp 2 --recompute 1/4",
]


def draw_mesh(seed):
    rng, sizes = random.Random(seed), {}
    while not 1 < math.prod(sizes.values()) <= 12:
        sizes = {axis: rng.choice([1, 1, 2, 3]) for axis in ("--fsdp", "--dp", "--tp", "--cp", "--pp")}
    sizes["--micro-batches"] = rng.choice([1, 1, 2, 3])
    sizes["--recompute"] = rng.choice(["none", "none", "1/4", "1/2", "3/4", "all"])
    return [str(word) for pair in sizes.items() for word in pair]


def declare_batch(model):
    """The commonest first size among the inputs becomes the batch, whatever the graph does with it."""
    shapes = [spec["shape"] for spec in model["inputs"].values() if spec["shape"] and spec["shape"][0] > 1]
    if not shapes:
        return model
    size = statistics.mode(shape[0] for shape in shapes)
    inputs = {
        name: spec | {"shape": ["B", *spec["shape"][1:]]} if spec["shape"][:1] == [size] else spec
        for name, spec in model["inputs"].items()
    }
    return model | {"dims": {"B": size}, "batch": "B", "inputs": inputs}


def rms(tensor):
    return tensor.double().square().mean().sqrt().item() if tensor.numel() else 0.0


def errors(got, want):
    """Relative L2 errors, with a floor for tensors that are about zero."""
    floor = 0.02 * max(rms(value) for value in want.values())
    for name, value in want.items():
        if got[name].shape != value.shape:
            yield name, math.inf
        else:
            yield (
                name,
                rms(got[name].double() - value.double()) / max(rms(value), floor if "grad." in name else 0.1),
            )


def write_case(graph, case, divide):
    shutil.rmtree(case)
    case.mkdir()
    model = declare_batch(graph.model) if divide else graph.model
    (case / "model.json").write_text(json.dumps(model).replace('{"out"', '\n{"out"'))
    save_file(graph.weights, case / "weights.safetensors")
    save_file(graph.inputs, case / "inputs.safetensors")


def check_interpreted_ranks(tpcc, seed, graph, case, divide):
    """Returns what is wrong, or None. A graph that refuses micro-batches is tried without them."""
    write_case(graph, case, divide=True)
    command = [tpcc.with_name("tpcc-interpret"), *draw_mesh(seed)]
    done = subprocess.run(command, cwd=case, capture_output=True, text=True, check=False)
    if "cannot be divided into micro-batches" in done.stderr:
        command[command.index("--micro-batches") + 1] = "1"
        done = subprocess.run(command, cwd=case, capture_output=True, text=True, check=False)
    if not done.returncode:
        return None
    return f"{' '.join(command[1:])} exited {done.returncode}: {done.stderr[-500:]}"


def check(tpcc, seed, graph, case, divide):
    """Returns what is wrong, or None."""
    write_case(graph, case, divide)
    want = {
        name: value.detach()
        for name, value in reference.run(graph.model, graph.weights, graph.inputs).items()
    }
    reference.save(want, case / "expected.safetensors")
    # Some graphs are ill-conditioned; PyTorch's own f32 error shows which.
    torch.set_default_dtype(torch.float32)
    allowed = {
        name: 2e-4 + 20 * error
        for name, error in errors(reference.run(graph.model, graph.weights, graph.inputs), want)
    }
    torch.set_default_dtype(torch.float64)

    shared = [case / "model.json", "--weights", case / "weights.safetensors", "--threads", str(1 + seed % 4)]
    shared += DIVISIONS[seed % len(DIVISIONS)].split() if divide else []
    for command in (
        ["run", *shared, "--inputs", case / "inputs.safetensors", "--grads", "-o", case / "got.safetensors"],
        [
            "train",
            *shared,
            "--data",
            case / "inputs.safetensors",
            "--steps",
            "1",
            "--no-shuffle",
            "-o",
            case / "trained",
        ],
    ):
        done = subprocess.run([tpcc, *command], capture_output=True, text=True, check=False)
        if done.returncode == 2 and "cannot be divided into micro-batches" in done.stderr:
            return None
        if done.returncode:
            return f"{command[0]} exited {done.returncode}: {done.stderr[-500:]}"
    got = load_file(case / "got.safetensors")
    subprocess.run([tpcc.with_name("tpcc-interpret")], cwd=case, check=True)
    for judge, expected in (
        ("the interpreter", load_file(case / "interpreted.safetensors")),
        ("PyTorch", want),
    ):
        for name, error in errors(got, {name: expected[name] for name in want}):
            if not error <= allowed[name]:
                return f"{name}: relative error {error:.1e} against {judge}"
    norm = math.hypot(*(got[f"grad.{name}"].norm().item() for name in graph.weights))
    for name, trained in load_file(case / "trained" / "model.safetensors").items():
        expected = graph.weights[name] - 0.01 * min(1, 1 / (norm + 1e-6)) * got[f"grad.{name}"]
        if not torch.allclose(trained, expected, rtol=1e-6, atol=2e-6):
            return f"the update of {name} does not follow its gradient"
    return None


def name_of(node):
    """Only its first result is ever read."""
    return node["out"] if isinstance(node["out"], str) else node["out"][0]


def pruned(graph, nodes):
    """The same graph with those of the nodes, and of the sources, that its loss needs."""
    needed, kept = {"loss"}, []
    for node in reversed(nodes):
        if name_of(node) in needed:
            needed = needed - {name_of(node)} | set(node["in"])
            kept.insert(0, node)
    small = copy.copy(graph)
    small.weights, small.inputs = (
        {k: v for k, v in d.items() if k in needed} for d in (graph.weights, graph.inputs)
    )
    small.model = graph.model | {
        "nodes": kept,
        "params": {name: {"shape": list(value.shape)} for name, value in small.weights.items()},
        "inputs": {name: graph.model["inputs"][name] for name in small.inputs},
        "outputs": [name for name in graph.model["outputs"] if any(name_of(node) == name for node in kept)],
    }
    return small


def smaller_graphs(graph):
    """Each lacks half the loss's terms or one of them, or has a parameter in place of a computed value."""
    nodes = graph.model["nodes"]
    terms = [node for node in nodes if node["in"] == ["loss", "term"]]
    for dropped in (terms[::2], terms[1::2], *([term] for term in terms)):
        if dropped:
            yield pruned(graph, [node for node in nodes if not any(node is term for term in dropped)])
    for node in reversed(nodes):
        value = graph.values.get(name_of(node))
        if value is not None and value.is_floating_point():
            cut = copy.copy(graph)
            cut.weights = graph.weights | {name_of(node): value.detach().float().contiguous().clone()}
            yield pruned(cut, [other for other in nodes if other is not node])


def try_seed(args, seed):
    graph = Graph(seed)
    (graph.grow_masks if args.masks else graph.grow)()
    graph.finish()
    with tempfile.TemporaryDirectory() as case:
        judge = check_interpreted_ranks if args.no_kernels else check
        fault_of = partial(judge, args.tpcc.resolve(), seed, case=Path(case), divide=args.divide)
        if not fault_of(graph):
            return None
        while smaller := next(filter(fault_of, smaller_graphs(graph)), None):
            graph = smaller
        fault = fault_of(graph) or "a fault that does not repeat"
        if args.keep:
            shutil.copytree(case, args.keep / f"seed-{seed}", dirs_exist_ok=True)
        return f"FAIL seed {seed}, shrunk to {len(graph.model['nodes'])} nodes: {fault}"


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("tpcc", type=Path)
    parser.add_argument("--jobs", type=int, default=2)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--count", type=int, default=50)
    parser.add_argument("--keep", type=Path)
    parser.add_argument("--divide", action="store_true")
    parser.add_argument("--no-kernels", action="store_true", help="interpret the ranks of a random mesh")
    parser.add_argument("--masks", action="store_true", help="grow only attention under random masks")
    args = parser.parse_args()
    torch.set_default_dtype(torch.float64)
    torch.set_num_threads(1)
    failed = 0
    with ProcessPoolExecutor(args.jobs, multiprocessing.get_context("fork")) as pool:
        for fault in filter(
            None, pool.map(partial(try_seed, args), range(args.first, args.first + args.count))
        ):
            failed += 1
            print(fault, flush=True)
    print(f"{args.count - failed} passed, {failed} failed")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
