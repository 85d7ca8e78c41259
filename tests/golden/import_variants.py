#!/usr/bin/env python3
"""Hold `tpcc import` against small random checkpoints from transformers, one for each kind of config."""

import argparse
import json
import sys
import tempfile
from pathlib import Path

import torch
import transformers
from family_variants import SIZES, VARIANTS
from safetensors.torch import load_file, save_file

ROOT = Path(__file__).resolve().parents[2]
sys.path.insert(0, str(ROOT / "python"))
import compare_transformers as compare  # noqa: E402

MESH = ("--fsdp", "2", "--tp", "2")
DOCUMENTS = (5, 1, 14, 4)  # the lengths in a packed row


def model_class(config, classifies):
    if classifies:
        return transformers.AutoModelForSequenceClassification
    return (
        transformers.AutoModelForImageTextToText
        if "text_config" in config
        else transformers.AutoModelForCausalLM
    )


def save_checkpoint(folder, config, options):
    text = json.dumps(config if "text_config" in config else SIZES | config)
    (folder / "config.json").write_text(text)
    model = model_class(config, options.get("classifies")).from_config(
        transformers.AutoConfig.from_pretrained(folder)
    )
    for name, tensor in model.state_dict().items():
        is_gain = name.endswith(("norm.weight", "layer_scalar")) and bool(tensor.all())
        torch.nn.init.normal_(tensor, mean=float(is_gain), std=0.25)
    saved = (model.model if options.get("headless") else model).to(options.get("dtype", torch.float32))
    saved.save_pretrained(
        folder, max_shard_size=options.get("shard", "1GB"), save_original_format=not options.get("stacked")
    )
    if options.get("as_written"):
        (folder / "config.json").write_text(text)


def compare_packed(setup, model):
    """Each document of a packed row gives what it gives alone, and the gradients add up."""
    batch = setup.batch(0)
    documents = [length * batch["input_ids"].shape[1] // sum(DOCUMENTS) for length in DOCUMENTS]
    positions = torch.cat([torch.arange(length) for length in documents]).expand_as(batch["input_ids"])
    inputs, output = setup.scratch / "packed.safetensors", setup.scratch / "out.safetensors"
    save_file(
        {name: rows.contiguous().clone() for name, rows in (batch | {"position_ids": positions}).items()},
        inputs,
    )
    setup.call(
        "run", setup.weights, "--inputs", inputs, "--grads", *(() if setup.flags else MESH), "-o", output
    )
    model.zero_grad()
    logits = torch.cat([model(ids).logits for ids in batch["input_ids"].split(documents, 1)], 1)
    torch.nn.functional.cross_entropy(logits.flatten(0, 1), batch["targets"].flatten()).backward()
    return compare.judge(
        load_file(output), compare.gradients_of(model) | {"logits": logits}, "packed, on a mesh: "
    )


def compare_saved(setup, model):
    """transformers loads what LoRA saves once it is merged, and that is the model that was trained."""
    data, run, merged = (setup.scratch / name for name in ("data.safetensors", "run", "merged"))
    save_file({name: rows.clone() for name, rows in setup.data.items()}, data)
    lora = ("--lora", "*_proj", "--lora-rank", "2")
    setup.call(
        "train", setup.weights, *lora, "--data", data, "--steps", 2, "--lr", 0.05, "--quiet", "-o", run
    )
    compare.call(setup.tpcc, "merge", run, "-o", merged)
    reloaded, report = type(model).from_pretrained(
        merged, output_loading_info=True, attn_implementation="eager", experts_implementation="eager"
    )
    ids = setup.batch(0)["input_ids"]
    with torch.no_grad():
        before, after = model(ids).logits, reloaded.eval()(ids).logits
    return [
        compare.verdict(
            "weights that transformers missed in the merged folder", sum(map(len, report.values())), 0
        ),
        compare.verdict(
            "its logits there", compare.error(setup.run(run, *lora)["logits"], after), compare.LOGITS_LIMIT
        ),
        compare.verdict("the change that training made, inverted", 1 / compare.error(after, before), 1e3),
    ]


def compare_trained(setup, model):
    """transformers loads what a run of all the weights saves."""
    data, run = setup.scratch / "data.safetensors", setup.scratch / "whole"
    setup.call("train", setup.weights, "--data", data, "--steps", 1, "--lr", 0.05, "--quiet", "-o", run)
    with torch.no_grad():
        logits = compare.load_model(run, type(model))(setup.batch(0)["input_ids"]).logits
    error = compare.error(setup.run(run)["logits"], logits)
    return [compare.verdict("logits of a saved run", error, compare.LOGITS_LIMIT)]


def compare_classifier(setup, model):
    config, rows = model.config, len(setup.data["input_ids"])
    setup.data["input_ids"][1, 9:] = config.pad_token_id
    is_numbered = config.num_labels > 1 and config.problem_type is None
    targets = (
        torch.arange(rows) % config.num_labels
        if is_numbered
        else torch.rand(rows, config.num_labels).squeeze(1)
    )
    inputs, output = setup.scratch / "rows.safetensors", setup.scratch / "out.safetensors"
    save_file({"input_ids": setup.data["input_ids"].clone(), "targets": targets}, inputs)
    setup.call("run", setup.weights, "--inputs", inputs, "--grads", "-o", output)
    result = model.double()(setup.data["input_ids"], labels=targets if is_numbered else targets.double())
    result.loss.backward()
    return compare.judge(load_file(output), compare.gradients_of(model) | {"logits": result.logits}, "")


def compare_variant(name, weights, scratch, args):
    config, options = VARIANTS[name]
    torch.manual_seed(0)
    tokens = torch.randint(SIZES["vocab_size"], (2, 4, sum(DOCUMENTS) * options.get("stretch", 1)))
    tokens[0, 0, 3:5] = torch.tensor([0, 1])  # the padding tokens
    save_checkpoint(weights, config, options)
    data = {"input_ids": tokens[0], "targets": tokens[1]}
    setup = compare.Setup(compare.TPCC, weights, scratch, data, tuple(args.flags.split()))
    model = compare.load_model(weights, model_class(config, options.get("classifies")))
    if options.get("classifies"):
        return compare_classifier(setup, model)
    results = compare.compare_gradients(setup, model, with_f32=False) + compare.compare_generation(
        setup, model
    )
    if args.all or (options.get("thorough") and not args.quick):
        results += compare_saved(setup, model) + (compare_trained(setup, model) if args.all else [])
        results += compare_packed(setup, model.double())
    return results


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=VARIANTS)
    parser.add_argument("--all", action="store_true", help="pack, shard, train and merge every variant")
    parser.add_argument("--quick", action="store_true", help="do that to none")
    parser.add_argument("--flags", default="", help="for every command, as in --flags='--fsdp 2 --ep 2'")
    args = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(1)
    results = []
    for name in args.names:
        print(name, flush=True)
        with tempfile.TemporaryDirectory() as weights, tempfile.TemporaryDirectory() as scratch:
            results += compare_variant(name, Path(weights), Path(scratch), args)
    return compare.conclude(results)


if __name__ == "__main__":
    sys.exit(main())
