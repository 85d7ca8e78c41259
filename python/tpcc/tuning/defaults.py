"""The settings that a run has unless flags say otherwise."""

import math

from tpcc.tuning.options import Options

ENOUGH_STEPS, MOST_EPOCHS = 300, 3
WARMUP_SHARE = 0.05


def learning_rate(width: float, *, lora: bool, loss: str) -> float:
    """It falls as models widen: with LoRA it is 7e-4 at a width of 576, and 1e-4 at 4,096.

    Full tuning takes a tenth of that, and DPO a tenth again.
    """
    rate = min(0.4 / width, 1e-3) / (1 if lora else 10) / (10 if loss == "dpo" else 1)
    return float(f"{rate:.0e}")


def usual_training(options: Options, steps_an_epoch: int, rate: float) -> Options:
    usual: Options = {"lr": rate, "schedule": "cosine"}
    if not options.keys() & {"steps", "epochs"}:
        usual["epochs"] = min(math.ceil(ENOUGH_STEPS / steps_an_epoch), MOST_EPOCHS)
    if not options.keys() & {"warmup", "warmup_share"}:
        usual["warmup_share"] = WARMUP_SHARE
    return usual
