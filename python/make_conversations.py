#!/usr/bin/env python3
"""Turn conversations into data for `tpcc train`, in which only the assistant's tokens are targets.

    make_conversations.py MODEL FILE... -o data.safetensors

MODEL is a folder, or a name on Hugging Face, whose tokenizer has a chat template. The files are those that
`tpcc tune` reads. Needs numpy, safetensors, jinja2, tokenizers and huggingface_hub.
"""

import argparse
import sys
from pathlib import Path

import numpy as np
from safetensors.numpy import save
from spare_inputs import files_of_model, spare_inputs
from tpcc.conversations.tokenizing import Tokenizing, Tokens
from tpcc.conversations.vocabulary import GENERATION_FILE, TEMPLATE_FILE, Vocabulary, read_template
from tpcc.hub import locate

IGNORED = -100


def read_vocabulary(model: str) -> Vocabulary:
    """Only transformers can convert a tokenizer of the older kinds."""
    folder = locate(model, with_weights=False)
    if (folder / "tokenizer.json").exists():
        return Vocabulary(folder)
    from transformers import AutoTokenizer

    return Vocabulary(folder, AutoTokenizer.from_pretrained(folder).backend_tokenizer)


def serialize(rows: list[Tokens], padding: int, files: dict[str, bytes]) -> bytes:
    if any(((row.weights != 0) & (row.weights != 1)).any() for row in rows):
        raise ValueError("this file can hold only weights of 0 and 1; `tpcc tune` takes others")
    lengths = np.array([len(row.ids) - 1 for row in rows], np.int32)
    is_token = np.arange(lengths.max()) < lengths[:, None]
    ids, targets = np.full(is_token.shape, padding, np.int32), np.full(is_token.shape, IGNORED, np.int32)
    ids[is_token] = np.concatenate([row.ids[:-1] for row in rows])
    targets[is_token] = np.concatenate([np.where(row.weights, row.ids, IGNORED)[1:] for row in rows])
    notes = {f"file/{name}": contents.decode() for name, contents in files.items()}
    return save({"tpcc.lengths": lengths, "input_ids": ids, "targets": targets}, notes or None)


def convert(args: argparse.Namespace) -> Tokenizing:
    templates = [args.template] if args.template else []
    spare_inputs(args.output, [*args.files, *templates, *files_of_model(args.model)])
    vocabulary = read_vocabulary(args.model)
    if args.template:
        vocabulary.use_template(read_template(args.template), str(args.template))
    if not vocabulary.template:
        raise ValueError(f"{args.model} has no chat template; give one with --template")
    tokenizing = Tokenizing(vocabulary, args.max_length + 1, pairs=False)  # the last is only a target
    rows = [tokens for (tokens,) in tokenizing.read(args.files)]
    if not rows:
        raise ValueError(f"no conversation has a reply within {args.max_length} tokens")
    # `tpcc train` saves these with its weights.
    files = {name: vocabulary.files()[name] for name in (TEMPLATE_FILE, GENERATION_FILE) if args.template}
    args.output.write_bytes(serialize(rows, vocabulary.id_of("pad_token") or 0, files))
    return tokenizing


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("-o", "--output", required=True, type=Path)
    parser.add_argument("--max-length", type=int, default=1024, help="in tokens (default 1024)")
    parser.add_argument("--template", type=Path, help="a Jinja chat template, in place of the tokenizer's")
    args = parser.parse_args()
    try:
        done = convert(args)
    except (OSError, ValueError) as error:
        print(f"make_conversations.py: {error}", file=sys.stderr)
        return 2
    for line in done.notes.lines():
        print(f"make_conversations.py: warning: {line}", file=sys.stderr)
    counts = done.counts
    print(
        f"wrote {counts.rows:,} conversations with {counts.targets:,} targets to {args.output}; "
        f"at {args.max_length} tokens, {counts.truncated:,} were truncated "
        f"and {counts.dropped:,} had no reply left and were dropped",
        file=sys.stderr,
    )
    return 0


if __name__ == "__main__":
    sys.exit(main())
