"""TRL with peft as a peer: one epoch of LoRA. Prints its loss, and the seconds of its training loop.

usage: python -m peers.in_trl MODEL ROWS.jsonl BATCH RANK TYPE BATCHING
"""

import json
import sys
import tempfile
import time
from typing import Any

import datasets
import peft
import torch
import transformers
import trl


def batchings(batch: int) -> dict[str, dict[str, Any]]:
    """Each takes that many conversations a step."""
    return {
        "padded": {"per_device_train_batch_size": batch},
        "by-length": {"per_device_train_batch_size": batch, "train_sampling_strategy": "group_by_length"},
        "one-by-one": {"per_device_train_batch_size": 1, "gradient_accumulation_steps": batch},
        "padding-free": {"per_device_train_batch_size": batch, "padding_free": True},
    }


def main() -> None:
    model, rows, batch, rank, dtype, batching = sys.argv[1:]
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    datasets.disable_progress_bars()
    with tempfile.TemporaryDirectory() as folder, open(rows) as file:
        settings = trl.SFTConfig(
            output_dir=folder,
            use_cpu=True,
            bf16=dtype == "bfloat16",
            gradient_checkpointing=False,
            num_train_epochs=1,
            max_length=None,
            learning_rate=4e-4,
            lr_scheduler_type="constant",
            save_strategy="no",
            disable_tqdm=True,
            report_to=[],
            **batchings(int(batch))[batching],
        )
        trainer = trl.SFTTrainer(
            transformers.AutoModelForCausalLM.from_pretrained(model, dtype=getattr(torch, dtype)),
            args=settings,
            train_dataset=datasets.Dataset.from_list(list(map(json.loads, file))),
            peft_config=peft.LoraConfig(r=int(rank), lora_alpha=2 * int(rank), target_modules="all-linear"),
        )
        trainer.remove_callback(transformers.PrinterCallback)
        start = time.perf_counter()
        loss = trainer.train().training_loss
    print(json.dumps({"seconds": time.perf_counter() - start, "loss": loss}))


if __name__ == "__main__":
    main()
