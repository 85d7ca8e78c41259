"""`tpcc chat`: a conversation in the terminal."""

import argparse
import json
import math
import sys
import tempfile
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from tpcc.command_line import (
    Parser,
    compile_keywords,
    compile_words,
    count,
    given_dims,
    number,
    positive,
    say,
)
from tpcc.conversations.examples import Message
from tpcc.conversations.notes import RowError
from tpcc.conversations.vocabulary import GENERATION_FILE, Vocabulary, read_template
from tpcc.errors import BadInputError
from tpcc.flags import as_flags
from tpcc.loading import start_session
from tpcc.pretrained import Pretrained
from tpcc.saving import MODEL
from tpcc.session import Array, Decoding, Session
from tpcc.stored import are_in_bf16
from tpcc.text import Codec

USUAL_LENGTH = 1024  # of a reply, at most
SAMPLING = ("temperature", "top_k", "top_p", "min_p")
READ_SETTINGS = {*SAMPLING, "do_sample", "repetition_penalty", "max_new_tokens", "max_length", "eos_token_id"}
# Those that change nothing in a reply, and values of others at which they do not.
IDLE_SETTINGS = {"bos_token_id", "pad_token_id", "transformers_version", "use_cache", "cache_implementation"}
IDLE_VALUES = {"num_beams": 1, "num_return_sequences": 1, "length_penalty": 1, "typical_p": 1}


def _parser() -> Parser:
    parser = Parser(
        "chat",
        "MODEL [--prompt TEXT] [FLAGS]",
        "Talks to a model through its chat template. /clear starts again, and Ctrl-D ends. "
        "Sampling is as generation_config.json has it, unless a flag says otherwise.",
        "It also takes the flags that say how to compile, such as --quantize and --threads.",
    )
    parser.add_model()
    parser.add_argument(
        "--prompt",
        action="append",
        metavar="TEXT",
        help="print the reply to this, and end; repeat it for more turns",
    )
    parser.add_argument("--system", metavar="TEXT", help="the system prompt")
    parser.add_argument(
        "--template", type=Path, metavar="FILE", help="a Jinja chat template, in place of the model's"
    )
    parser.add_argument(
        "--weights", action="append", metavar="PATH", help="more weights, such as peft's adapters"
    )
    parser.add_argument(
        "--max-tokens", type=positive, metavar="N", help=f"for each reply (default {USUAL_LENGTH})"
    )
    parser.add_argument("--temperature", type=number, metavar="X", help="0 is greedy")
    parser.add_argument("--top-k", type=count, metavar="N", help="sample from the N likeliest tokens")
    parser.add_argument(
        "--top-p", type=number, metavar="X", help="from the fewest that have this much probability"
    )
    parser.add_argument(
        "--min-p", type=number, metavar="X", help="from those with this share of the likeliest's"
    )
    parser.add_argument(
        "--repetition-penalty", type=number, metavar="X", help="over 1, it discourages tokens so far"
    )
    parser.add_argument("--stop", action="append", metavar="IDS", help="tokens that end a reply, or none")
    parser.add_argument("--seed", type=count, default=0, metavar="N", help="for sampling (default 0)")
    parser.add_switch(
        "--json", "print each reply as an object, with its tokens and how many of its prompt's were cached"
    )
    parser.add_library_flags(compile_keywords())
    return parser


def _stop_tokens(given: list[str] | None, usual: list[int]) -> Array:
    words = [word for ids in given or [] if ids != "none" for word in ids.replace(",", " ").split()]
    if not all(word.isdecimal() and int(word) < 2**31 for word in words):
        raise BadInputError(f"--stop takes token ids such as 464,3290, not '{','.join(words)}'")
    return np.array(list(map(int, words)) if given else usual, np.int32)


def _choose_decoding(given: argparse.Namespace, config: dict[str, Any]) -> Decoding:
    """As in transformers, a config's sampling counts only with do_sample, and its usual top_k is 50."""
    for key, value in config.items():
        if value and key not in READ_SETTINGS | IDLE_SETTINGS and value != IDLE_VALUES.get(key):
            warnings.warn(f"'{key}' in {GENERATION_FILE} is not used", stacklevel=1)
    chosen = {key: getattr(given, key) for key in SAMPLING if getattr(given, key) is not None}
    settings: dict[str, Any] = {"temperature": 1} if chosen else {}
    if config.get("do_sample"):
        settings = {"temperature": 1, "top_k": 50} | {
            key: config[key] for key in SAMPLING if config.get(key) is not None
        }
    settings |= chosen
    if settings.get("top_p") == 0:  # only the likeliest is left, but to the library 0 is no top_p
        settings["top_k"] = 1
    penalty = (
        (config.get("repetition_penalty") or 1)
        if given.repetition_penalty is None
        else given.repetition_penalty
    )
    if penalty <= 0:
        raise BadInputError("a repetition penalty must be over 0")
    stop = _stop_tokens(given.stop, config["eos_token_id"])
    return Decoding(**settings, repetition_penalty=penalty, seed=given.seed, stop=stop, keeps_cache=True)


class Reply:
    """Its text so far. A character whose bytes have not all come is held back."""

    CONTEXT = 8  # tokens of the prompt, which are enough to show how the first is spaced

    def __init__(self, vocabulary: Vocabulary, prompt: Array, stop: list[int]) -> None:
        self._tokenizer, self._stop = vocabulary.tokenizer, stop
        self._context: list[int] = prompt[-self.CONTEXT :].tolist()
        self._skipped = len(self._decode(self._context))
        self._shown = 0
        self.tokens: list[int] = []

    def _decode(self, ids: list[int]) -> str:
        return str(self._tokenizer.decode(ids, skip_special_tokens=False))

    def text(self) -> str:
        tokens = self.tokens[:-1] if self.tokens and self.tokens[-1] in self._stop else self.tokens
        return self._decode(self._context + tokens)[self._skipped :]

    def show(self, is_whole: bool) -> None:
        text = self.text() if is_whole else self.text().rstrip("\ufffd")
        print(
            text[self._shown :] if self._shown else text.removeprefix(" "),
            end="\n" if is_whole else "",
            flush=True,
        )
        self._shown = max(self._shown, len(text))


class Chat:
    def __init__(self, given: argparse.Namespace) -> None:
        model = Pretrained(given.model, given.base)
        self._vocabulary = model.vocabulary
        if given.template:
            self._vocabulary.use_template(read_template(given.template), str(given.template))
        if not self._vocabulary.template:
            warnings.warn(
                "the model has no chat template, so it just continues each text; see --template", stacklevel=1
            )
        self._config = self._vocabulary.generation_config()
        self._decoding = _choose_decoding(given, self._config)
        self._stop: list[int] = [] if self._decoding.stop is None else self._decoding.stop.tolist()
        self._given = given
        self._open(model)
        self.clear()

    def _open(self, model: Pretrained) -> None:
        chosen = {
            key: value for key in compile_keywords() if (value := getattr(self._given, key)) is not None
        }
        is_exact = not self._given.weights and are_in_bf16(model.weights.tensors.values())
        usual = {"quantize": "bf16"} if is_exact else {}
        weights = {"weights": [*model.sources, *(self._given.weights or [])]}
        flags = usual | model.flags | chosen | weights | {"inference": True}
        self._session = start_session(flags)
        with tempfile.TemporaryDirectory() as scratch:
            Path(scratch, MODEL).write_text(json.dumps(model.graph))
            dims = model.dims | given_dims(self._given.dims)
            self._plan, _ = self._session.compile(str(Path(scratch, MODEL)), compile_words(flags, dims))
        self._session.load(as_flags(weights))
        self._positions = int(self._session.dim(self._plan, "P"))
        self._leads = not self._session.rank()

    def clear(self) -> None:
        system = self._given.system
        self._messages: list[Message] = [] if system is None else [{"role": "system", "content": system}]

    def _prompt(self, messages: list[Message]) -> Array:
        template, tokenizer = self._vocabulary.template, self._vocabulary.tokenizer
        if not template:
            return Codec.of(tokenizer).encode_prompt(
                "".join(m["content"] for m in messages if m["role"] == "system") + messages[-1]["content"]
            )
        try:
            text = template.render(messages, {}, opens_reply=True)
        except RowError as error:
            raise BadInputError(str(error)) from None
        return np.array(tokenizer.encode(text, add_special_tokens=False).ids, np.int32)

    def _most_tokens(self, prompt: Array) -> int:
        room = self._positions - len(prompt)
        if room < 1:
            raise BadInputError(
                f"the conversation has {len(prompt):,} tokens, and the model takes {self._positions:,}"
            )
        whole = self._config.get("max_length") or math.inf
        usual = min(whole - len(prompt), USUAL_LENGTH) if whole > len(prompt) else USUAL_LENGTH
        return int(min(self._given.max_tokens or self._config.get("max_new_tokens") or usual, room))

    def answer(self, text: str) -> None:
        messages = [*self._messages, {"role": "user", "content": text.encode(errors="replace").decode()}]
        prompt = self._prompt(messages)
        reply, most = Reply(self._vocabulary, prompt, self._stop), self._most_tokens(prompt)

        def show_token(token: int) -> None:
            reply.tokens.append(token)
            if self._leads and not self._given.json:
                reply.show(is_whole=False)

        # Ranks that were started for it are other processes, which cannot call back.
        decoding = replace(
            self._decoding, on_token=show_token if isinstance(self._session, Session) else None
        )
        made = self._session.generate(self._plan, [prompt], most, decoding)
        reply.tokens = made.tokens[made.mask].tolist()
        content = reply.text().removeprefix(" ")
        self._messages = [*messages, {"role": "assistant", "content": content}]
        if self._leads and self._given.json:
            counts = {"prompt_tokens": len(prompt), "cached_tokens": made.reused}
            print(json.dumps({"text": content, "tokens": reply.tokens, **counts}), flush=True)
        elif self._leads:
            reply.show(is_whole=True)
        if len(reply.tokens) == most and reply.tokens[-1] not in self._stop and not self._given.max_tokens:
            say(f"tpcc: the reply was cut at {most:,} tokens; see --max-tokens")


def _converse(chat: Chat) -> None:
    """On a terminal, Ctrl-C and a turn that is refused end only that turn."""
    is_terminal = sys.stdin.isatty()
    if is_terminal:
        import readline  # noqa: F401  (it gives input() editing and history)
    while True:
        try:
            line = input("> " if is_terminal else "")
        except EOFError:
            return
        try:
            if line.strip() == "/clear":
                chat.clear()
            elif line.strip():
                chat.answer(line)
        except (KeyboardInterrupt, BadInputError) as error:
            if not is_terminal:
                raise
            say(f"\ntpcc: {error}; that turn is forgotten, and /clear forgets them all")


def main(words: list[str]) -> None:
    given = _parser().parse_args(words)
    chat = Chat(given)
    for prompt in given.prompt or []:
        chat.answer(prompt)
    if not given.prompt:
        _converse(chat)
