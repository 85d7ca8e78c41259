"""A chat template, rendered as transformers renders it."""

import json
import re
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from tpcc.conversations.examples import Message
from tpcc.conversations.notes import RowError
from tpcc.errors import BadInputError

# Noncharacters, which no text has, stand where {% generation %} and its end are.
GENERATION_START, GENERATION_END = "\ufdd0", "\ufdd1"
GENERATION_TAG = re.compile(r"\{%[-+]?\s*generation\s*[-+]?%\}")
SAMPLE_REPLY = "Sample reply"
SAMPLE_TURNS: list[Message] = [
    {"role": "user", "content": "Hi"},
    {"role": "assistant", "content": SAMPLE_REPLY},
]


class _GenerationTag(Extension):
    tags = {"generation"}

    def parse(self, parser: Parser) -> jinja2.nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return jinja2.nodes.CallBlock(self.call_method("_marked"), [], [], body).set_lineno(line)

    def _marked(self, caller: Any) -> str:
        return f"{GENERATION_START}{caller()}{GENERATION_END}"


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, indent: int | None = None, **layout: Any) -> str:
    """Jinja's own would escape HTML and sort the keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **layout)


def _compile(source: str, origin: str) -> jinja2.Template:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols]
    )
    environment.filters["tojson"] = _to_json
    environment.filters["fromjson"] = json.loads
    environment.globals.update(raise_exception=_raise_exception, strftime_now=datetime.now().strftime)
    try:
        return environment.from_string(source)
    except jinja2.TemplateSyntaxError as error:
        raise BadInputError(f"{origin}: line {error.lineno} of the chat template: {error.message}") from None


class Template:
    """`variants` has the text under "default", and perhaps another under "tool_use"."""

    def __init__(self, variants: dict[str, str], special_tokens: dict[str, str], origin: str) -> None:
        self.variants, self.special_tokens = variants, special_tokens
        self._compiled = {name: _compile(source, origin) for name, source in variants.items()}
        self._words = set(re.findall(r"\w+", " ".join(variants.values())))
        self.marks_replies = all(GENERATION_TAG.search(source) for source in variants.values())

    def mentions(self, name: str) -> bool:
        return name in self._words

    def render_marked(
        self, messages: list[Message], settings: dict[str, Any], opens_reply: bool = False
    ) -> str:
        variant = "tool_use" if "tools" in settings and "tool_use" in self._compiled else "default"
        variables = {"tools": None, "documents": None, **self.special_tokens, **settings}
        try:
            return self._compiled[variant].render(
                variables, messages=messages, add_generation_prompt=opens_reply
            )
        except Exception as error:  # a template is a program, and can fail in any way
            raise RowError(f"the chat template refuses this conversation: {error}") from error

    def render(self, messages: list[Message], settings: dict[str, Any], opens_reply: bool = False) -> str:
        return without_marks(self.render_marked(messages, settings, opens_reply))

    def endings(self) -> tuple[str, str]:
        """What follows a reply at the end of a conversation, and in its middle. Empty if it refuses."""
        try:
            texts = (
                self.render(SAMPLE_TURNS, {}),
                self.render([*SAMPLE_TURNS, SAMPLE_TURNS[0]], {}, opens_reply=True),
            )
        except RowError:
            return "", ""
        return texts[0].partition(SAMPLE_REPLY)[2], texts[1].partition(SAMPLE_REPLY)[2]


def without_marks(text: str) -> str:
    return text.replace(GENERATION_START, "").replace(GENERATION_END, "")
