#!/usr/bin/env python3
"""Turn JSONL conversations into data for `tpcc train`, in which only the assistant's tokens are targets.

    make_conversations.py MODEL FILE.jsonl... -o data.safetensors

MODEL is a folder, or a name on Hugging Face, whose tokenizer has a chat template. Each line has "messages",
with a "role" and a "content" each; or ShareGPT's "conversations"; or a "prompt" and a "completion".
Needs numpy, safetensors, jinja2 and transformers.
"""

import argparse
import json
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from jinja2 import TemplateError
from safetensors.numpy import save
from spare_inputs import files_of_model, spare_inputs
from transformers import AutoTokenizer

IGNORED = -100
SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}

Messages = list[dict[str, Any]]


@dataclass
class Rows:
    input_ids: list[list[int]] = field(default_factory=list)
    targets: list[list[int]] = field(default_factory=list)
    truncated: int = 0
    dropped: int = 0


def read_messages(record: Any) -> Messages:
    match record:
        case {"messages": list(messages)}:
            pass
        case {"conversations": list(turns)} if all(isinstance(turn, dict) for turn in turns):
            roles = [turn.get("from", turn.get("role")) for turn in turns]
            messages = [
                {"role": SHAREGPT_ROLES.get(role, role), "content": turn.get("value", turn.get("content"))}
                for role, turn in zip(roles, turns, strict=True)
            ]
        case {"prompt": str(prompt), "completion": str(completion)}:
            messages = [{"role": "user", "content": prompt}, {"role": "assistant", "content": completion}]
        case {"prompt": list(prompt_turns), "completion": list(completion_turns)}:
            messages = prompt_turns + completion_turns
        case _:
            raise ValueError('it needs "messages", "conversations", or a "prompt" and a "completion"')
    if not all(
        isinstance(m, dict) and isinstance(m.get("role"), str) and isinstance(m.get("content"), str)
        for m in messages
    ):
        raise ValueError('each message needs the strings "role" and "content"')
    if not any(message["role"] == "assistant" for message in messages[1:]):
        raise ValueError("the assistant never replies")
    return messages


def reply_spans(tokenizer: Any, messages: Messages, text: str) -> Iterator[tuple[int, int]]:
    """A reply runs from the end of its header through the token that ends the turn."""
    for index, message in enumerate(messages):
        if index and message["role"] == "assistant":
            before = tokenizer.apply_chat_template(
                messages[:index], tokenize=False, add_generation_prompt=True
            )
            through = tokenizer.apply_chat_template(messages[: index + 1], tokenize=False)
            if not text.startswith(before) or not text.startswith(through.rstrip()):
                raise ValueError("the chat template rewrites earlier turns, so the replies cannot be located")
            yield (
                len(before),
                len(
                    through.rstrip()
                    if through.rstrip().endswith(tuple(tokenizer.get_added_vocab()))
                    else through
                ),
            )


def add_row(rows: Rows, tokenizer: Any, messages: Messages, max_length: int) -> None:
    text = tokenizer.apply_chat_template(messages, tokenize=False)
    spans = list(reply_spans(tokenizer, messages, text))
    encoding = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    targets = [
        token if any(start < span_end and end > span_start for span_start, span_end in spans) else IGNORED
        for token, (start, end) in zip(encoding["input_ids"], encoding["offset_mapping"], strict=True)
    ][1:]
    places = [place for place, token in enumerate(targets) if token != IGNORED]
    kept = [place for place in places if place < max_length]
    rows.truncated += 0 < len(kept) < len(places)
    rows.dropped += not kept
    if kept:
        rows.input_ids.append(encoding["input_ids"][: kept[-1] + 1])
        rows.targets.append(targets[: kept[-1] + 1])


def read_rows(tokenizer: Any, paths: list[Path], max_length: int) -> Rows:
    rows = Rows()
    for path in paths:
        with path.open("rb") as file:
            for number, line in enumerate(file, 1):
                try:
                    if line.strip():
                        add_row(rows, tokenizer, read_messages(json.loads(line)), max_length)
                except (ValueError, TemplateError) as cause:
                    raise ValueError(f"{path}:{number}: {cause}") from cause
    if not rows.targets:
        raise ValueError(f"no conversation has a reply within {max_length} tokens")
    return rows


def serialize(rows: Rows, padding: int) -> bytes:
    lengths = np.array([len(row) for row in rows.targets], np.int32)
    tensors = {"tpcc.lengths": lengths}
    for name, lists, filler in (("input_ids", rows.input_ids, padding), ("targets", rows.targets, IGNORED)):
        tensors[name] = np.full((len(lengths), lengths.max()), filler, np.int32)
        tensors[name][np.arange(lengths.max()) < lengths[:, None]] = np.concatenate(lists)
    return save(tensors)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("-o", "--output", required=True, type=Path)
    parser.add_argument("--max-length", type=int, default=1024, help="in tokens (default 1024)")
    parser.add_argument("--template", type=Path, help="a Jinja chat template, in place of the tokenizer's")
    args = parser.parse_args()
    try:
        templates = [args.template] if args.template else []
        spare_inputs(args.output, [*args.files, *templates, *files_of_model(args.model)])
        tokenizer = AutoTokenizer.from_pretrained(args.model)
        if args.template:
            tokenizer.chat_template = args.template.read_text(encoding="utf-8")
        if not tokenizer.chat_template:
            raise ValueError(f"{args.model} has no chat template; give one with --template")
        rows = read_rows(tokenizer, args.files, args.max_length)
        args.output.write_bytes(serialize(rows, tokenizer.pad_token_id or 0))
    except (OSError, ValueError) as error:
        print(f"make_conversations.py: {error}", file=sys.stderr)
        return 2
    targets = sum(token != IGNORED for row in rows.targets for token in row)
    print(
        f"wrote {len(rows.targets):,} conversations with {targets:,} targets to {args.output}; "
        f"at {args.max_length} tokens, {rows.truncated:,} were truncated "
        f"and {rows.dropped:,} had no reply left and were dropped",
        file=sys.stderr,
    )
    return 0


if __name__ == "__main__":
    sys.exit(main())
