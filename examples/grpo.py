"""GRPO with a reward written in Python: python grpo.py [STEPS] [MODEL]

It teaches a model to finish "The largest of 3, 8, 5 is" with exactly " 8.". One plan trains and another
samples, on the same weights.
"""

import random
import sys

import numpy as np
import tpcc

PROMPTS, GROUP, ANSWER_TOKENS, IGNORED = 4, 8, 3, -100


def reward(digits: str, answer: str | None) -> float:
    return float((answer or "").startswith(f" {max(digits)}."))


def sample(sampler: tpcc.Model, questions: list[str]) -> tuple[list[tpcc.Completion], list[float]]:
    prompts = [f"The largest of {', '.join(digits)} is" for digits in questions]
    completions = sampler.sample(prompts, ANSWER_TOKENS, temperature=1, seed=random.getrandbits(63))
    return completions, [reward(digits, c.text) for digits, c in zip(questions, completions, strict=True)]


def learn(trainer: tpcc.Model, completions: list[tpcc.Completion], rewards: list[float]) -> None:
    """A row is a prompt and its completion. A position's target is the next token, if that was sampled."""
    shape = len(completions), max(len(c.prompt) for c in completions) + ANSWER_TOKENS - 1
    ids, targets, logprobs = np.zeros(shape, np.int32), np.full(shape, IGNORED), np.zeros(shape, np.float32)
    for row, c in enumerate(completions):
        sampled = slice(len(c.prompt) - 1, len(c.prompt) - 1 + len(c.tokens))
        ids[row, : sampled.stop] = [*c.prompt, *c.tokens[:-1]]
        targets[row, sampled], logprobs[row, sampled] = c.tokens, c.logprobs
    rows = {"input_ids": ids, "targets": targets, "old_logprobs": logprobs, "rewards": np.array(rewards)}
    trainer.step({name: array.reshape(PROMPTS, GROUP, *array.shape[1:]) for name, array in rows.items()})


def main(steps: str = "60", name: str = "HuggingFaceTB/SmolLM2-135M-Instruct") -> None:
    random.seed(0)
    questions = random.sample([f"{number:03}" for number in range(1000)], 1000)
    held_out, taught = questions[:96], questions[96:]
    trainer = tpcc.compile(
        name, loss="grpo", dims={"dropout": 0}, lr=1e-5, schedule="linear", steps=int(steps)
    )
    sampler = tpcc.compile(name, share=trainer)

    before = np.mean(sample(sampler, held_out)[1])
    for step in range(int(steps)):
        completions, rewards = sample(
            sampler, [q for q in random.sample(taught, PROMPTS) for _ in range(GROUP)]
        )
        learn(trainer, completions, rewards)
        print(f"step {step + 1}/{steps}  reward {np.mean(rewards):.2f}", file=sys.stderr)
    after = np.mean(sample(sampler, held_out)[1])
    print(f"mean reward on unseen questions: {before:.3f} before, {after:.3f} after")


if __name__ == "__main__":
    main(*sys.argv[1:])
