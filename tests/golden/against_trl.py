#!/usr/bin/env python3
"""Hold ten steps of `tpcc tune` against TRL's, in f32, from the same adapters and on rows in the same order.

Without a model, it makes a small random one.
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
from pathlib import Path

import datasets
import peft
import torch
import transformers
import trl
from made_tokenizers import SIZE, TEMPLATE, save_tokenizer
from tpcc.hub import locate

STEPS, BATCH, LIMIT = 10, 3, 1e-3
RATES = {"sft": 1e-3, "dpo": 2e-4}
WORDS = ["the", "model", "reads", "a", "graph", "and", "each", "kernel", "writes", "its", "part", "plan"]


def make_model(folder):
    save_tokenizer("smollm", folder, TEMPLATE)
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = transformers.LlamaConfig(vocab_size=SIZE, num_key_value_heads=2, initializer_range=0.1, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    return folder


def turn(role):
    return {"role": role, "content": " ".join(random.choices(WORDS, k=random.randint(1, 20)))}


def make_rows(loss):
    if loss == "dpo":
        return [
            {"prompt": [turn("user")], "chosen": [turn("assistant")], "rejected": [turn("assistant")]}
            for _ in range(STEPS * BATCH)
        ]
    return [
        {"messages": [turn(role) for role in ["user", "assistant"] * random.randint(1, 2)]}
        for _ in range(STEPS * BATCH)
    ]


def with_labels(row, tokenizer):
    """Each reply through its end token, worked out from transformers' own rendering."""
    messages = row["messages"]
    ids = tokenizer.apply_chat_template(messages)["input_ids"]
    labels = [-100] * len(ids)
    for reply in range(1, len(messages), 2):
        start = len(tokenizer.apply_chat_template(messages[:reply], add_generation_prompt=True)["input_ids"])
        through = tokenizer.apply_chat_template(messages[: reply + 1], tokenize=False).rstrip()
        end = len(tokenizer(through, add_special_tokens=False)["input_ids"])
        labels[start:end] = ids[start:end]
    return {"input_ids": ids, "labels": labels}


def losses_of_trl(base, adapters, rows, loss, scratch):
    model = transformers.AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    configure, trainer = (trl.DPOConfig, trl.DPOTrainer) if loss == "dpo" else (trl.SFTConfig, trl.SFTTrainer)
    settings = configure(
        output_dir=scratch / "trl",
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        max_steps=STEPS,
        per_device_train_batch_size=BATCH,
        train_sampling_strategy="sequential",
        learning_rate=RATES[loss],
        lr_scheduler_type="constant",
        logging_steps=1,
        save_strategy="no",
        disable_tqdm=True,
        report_to=[],
    )
    data = rows if loss == "dpo" else [with_labels(row, tokenizer) for row in rows]
    run = trainer(
        peft.PeftModel.from_pretrained(model, adapters, is_trainable=True),
        args=settings,
        train_dataset=datasets.Dataset.from_list(data),
        processing_class=tokenizer,
    )
    run.remove_callback(transformers.PrinterCallback)
    run.train()
    return [entry["loss"] for entry in run.state.log_history if "loss" in entry]


def losses_of_tpcc(base, adapters, rows, loss, scratch, *more):
    data, log = scratch / "rows.jsonl", scratch / "log.jsonl"
    data.write_text("".join(json.dumps(row) + "\n" for row in rows))
    flags = f"--steps {STEPS} --batch-size {BATCH} --lr {RATES[loss]} --schedule constant --warmup 0"
    flags += " --weight-decay 0"
    command = [
        sys.executable,
        "-m",
        "tpcc",
        "tune",
        base,
        "--weights",
        adapters,
        "--data",
        data,
        "--loss",
        loss,
    ]
    command += [
        *flags.split(),
        "--no-shuffle",
        "--autocast=none",
        "--quiet",
        "--overwrite",
        "--log",
        log,
        *more,
    ]
    subprocess.run([*command, "-o", scratch / "run"], check=True)
    return [json.loads(line)["loss"] for line in log.read_text().splitlines()]


def make_adapters(base, folder):
    """Both matrices are random, so that the first step shows whether they were read."""
    model = transformers.AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    adapted = peft.get_peft_model(model, peft.LoraConfig(r=4, lora_alpha=6, target_modules="all-linear"))
    for name, matrix in adapted.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(matrix, std=0.01)
    adapted.save_pretrained(folder)
    return folder


def agree(what, ours, theirs):
    gap = max(abs(own / other - 1) for own, other in zip(ours, theirs, strict=True))
    print(f"{'ok  ' if gap <= LIMIT else 'FAIL'} {what}: {ours[0]:.4f} to {ours[-1]:.4f}, within {gap:.1e}")
    return gap <= LIMIT


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?")
    name = parser.parse_args().model
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    datasets.disable_progress_bars()
    torch.manual_seed(0)
    random.seed(0)
    results = []
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        base = locate(name) if name else make_model(scratch / "base")
        adapters = make_adapters(base, scratch / "adapters")
        for loss in RATES:
            run = (base, adapters, make_rows(loss), loss, scratch)
            packed = losses_of_tpcc(*run)
            results.append(agree(f"{loss}, against TRL", packed, losses_of_trl(*run)))
            results.append(
                agree(f"{loss}, packed against unpacked", packed, losses_of_tpcc(*run, "--no-packing"))
            )
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
