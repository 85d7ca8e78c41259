#!/usr/bin/env python3
"""Time greedy decoding beside llama.cpp in each format of weights, in interleaved rounds. Prints Markdown.

It needs `pip install llama-cpp-python`, which builds llama.cpp for this processor. A build for any x86 is
several times slower.
"""

import argparse
import statistics
import sys
import tempfile
from pathlib import Path
from typing import Any

from compare import spread
from peers.in_llama_cpp import FORMATS, Decoder, write_gguf
from tokenizers import Tokenizer
from workloads import ROOT, figures, run

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "python"))
from tpcc.hub import locate

TEXT = "Here is a long story about a lighthouse keeper and the storm that changed her life."
TOGETHER = 16


def generate(args: argparse.Namespace, model: list[object], prompt: list[int], count: int) -> Any:
    """The prompts differ in their first token, so that none can share work."""
    flags = [f"--tokens={[prompt[0] + i, *prompt[1:]]}" for i in range(count)]
    flags += [f"--max-tokens={args.tokens}", f"--threads={args.threads}", "--stop=none", "--target=cpu"]
    return figures(args.tpcc, "generate", *model, *flags, "--json")


def measure(args: argparse.Namespace, checkpoint: Path, quantize: str, folder: Path) -> str:
    write_gguf(checkpoint, quantize, folder / "model.gguf")
    peers = [Decoder(folder / "model.gguf", args.threads, flash) for flash in (False, True)]
    # llama.cpp's cache is of halves too.
    model = [folder / "model.json", "--weights", checkpoint, "--quantize", quantize, "--autocast", "bf16"]
    prompt = Tokenizer.from_file(str(checkpoint / "tokenizer.json")).encode(TEXT).ids
    rates, ratios, gains = [], [], []
    for _ in range(args.rounds):
        alone = generate(args, model, prompt, 1)
        tokens, seconds = min((peer.greedy(prompt, args.tokens) for peer in peers), key=lambda run: run[1])
        rates.append(args.tokens / alone["seconds"])
        ratios.append(seconds / alone["seconds"])
        gains.append(TOGETHER * alone["seconds"] / generate(args, model, prompt, TOGETHER)["seconds"])
    pairs = zip(tokens, alone["completions"][0]["tokens"], strict=True)
    same = next((i for i, (theirs, own) in enumerate(pairs) if theirs != own), args.tokens)
    return f"| {quantize} | {statistics.median(rates):.0f} | {spread(ratios)} | {spread(gains)} | {same} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=list(FORMATS))
    for name, default in {"tokens": 128, "rounds": 5, "threads": 2}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--tpcc", type=Path, default=ROOT / "build" / "tpcc")
    args = parser.parse_args()
    checkpoint = str(locate(args.model))
    print(
        f"| weights | tokens a second | over llama.cpp (range) | {TOGETHER} prompts over one | same tokens |"
    )
    print("| --- " * 5 + "|")
    with tempfile.TemporaryDirectory() as folder:
        run(args.tpcc, "import", checkpoint, "-o", Path(folder) / "model.json")
        for quantize in args.formats:
            print(measure(args, Path(checkpoint), quantize, Path(folder)), flush=True)


if __name__ == "__main__":
    main()
