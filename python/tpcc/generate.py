"""`tpcc generate --prompt` for a model with a tokenizer: the command itself runs, on ids."""

import json
import os
import subprocess
from pathlib import Path

import numpy as np

from tpcc.command_line import Parser, positive
from tpcc.errors import BadInputError
from tpcc.text import Codec, TokenizerSource


def main(words: list[str]) -> int:
    parser = Parser("generate", "PLAN --weights DIR --prompt TEXT [FLAGS]", "See tpcc generate --help.")
    parser.add_argument("--prompt", action="append", required=True)
    parser.add_argument("--weights", action="append", required=True, type=Path)
    parser.add_argument("--samples", type=positive, default=1)
    parser.add_argument("--json", action="store_true")
    parser.add_argument("-o")
    given, rest = parser.parse_known_args(words)
    source = TokenizerSource.find(reversed(given.weights))
    if not source or any(word.startswith(("--tokens", "--prompts")) for word in rest):
        raise BadInputError(
            "--prompt needs a tokenizer.json in --weights, and neither --tokens nor --prompts"
        )
    codec = Codec.of(source.tokenizer)
    prompts = [codec.encode_prompt(text) for text in given.prompt]
    command = [
        os.environ.get("TPCC_COMMAND", "tpcc"),
        "generate",
        *rest,
        "--json",
        f"--samples={given.samples}",
    ]
    command += [*(f"--weights={path}" for path in given.weights), *(["-o", given.o] if given.o else [])]
    command += [f"--tokens={','.join(map(str, ids))}" for ids in prompts]
    ran = subprocess.run(command, stdout=subprocess.PIPE, check=False)
    if ran.returncode:
        return ran.returncode

    report, lines = json.loads(ran.stdout), []
    for index, completion in enumerate(report["completions"]):
        prompt = index // given.samples
        completion["text"] = codec.decode(np.array(completion["tokens"]), after=prompts[prompt])
        lines.append(given.prompt[prompt] + completion["text"])
    if given.json or not given.o:
        print(json.dumps(report) if given.json else "\n".join(lines))
    return 0
