"""From a row, in any of the usual layouts, to the conversation or the text that it holds."""

import json
import math
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from itertools import takewhile
from typing import Any

from tpcc.conversations.notes import Notes, RowError

Message = dict[str, Any]

# Each has several spellings, of which the first that a row has is used.
TURNS = ("messages", "conversations", "conversation")
PROMPT = ("prompt", "instruction", "question", "input")
CONTEXT = ("input", "context")  # of an instruction
COMPLETION = ("completion", "output", "response", "answer")
SYSTEM = ("system", "system_prompt")
REASONING = ("reasoning_content", "reasoning", "thinking")
STRUCTURED_FIELDS = (*TURNS, "tools", "history", "chat_template_kwargs")
FIELDS = {
    *STRUCTURED_FIELDS,
    *PROMPT,
    *CONTEXT,
    *COMPLETION,
    *SYSTEM,
    *REASONING,
    "chosen",
    "rejected",
    "text",
}

ROLES = {
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "model", "bot", "function_call"), "assistant"),
    **dict.fromkeys(("observation", "function"), "tool"),
}
USUAL_ROLES = ("system", "developer", "user", "assistant", "tool", "ipython")
LAYOUTS = (
    'it needs "messages", "conversations", a "prompt" and a "completion", an "instruction" and an "output", '
    '"chosen" and "rejected", or "text"'
)


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]
    weights: list[float]  # of each message's tokens in the loss
    settings: dict[str, Any] = field(default_factory=dict)  # for the template, such as its tools


@dataclass(frozen=True)
class PlainText:
    """No template applies to it."""

    prompt: str
    completion: str


Example = Conversation | PlainText


def is_enough(names: Collection[str]) -> bool:
    def has(spellings: Collection[str]) -> bool:
        return any(name in names for name in spellings)

    return has((*TURNS, "text")) or (has(PROMPT) and has(COMPLETION)) or is_preference(names)


def is_preference(record: Any) -> bool:
    return isinstance(record, Collection) and "chosen" in record and "rejected" in record


def _text(value: Any, what: str) -> str:
    if isinstance(value, int) and not isinstance(value, bool):
        return str(value)
    if not isinstance(value, str):
        raise RowError(f"{what} must be text, not {json.dumps(value, default=str)[:40]}")
    return value


def _parsed(value: Any, what: str) -> Any:
    """Some files keep JSON within a string."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError) as error:
        raise RowError(f"{what} is a string that is not valid JSON: {error}") from None


def _objects(value: Any, what: str) -> list[dict[str, Any]]:
    value = _parsed(value, what)
    listed = [value] if isinstance(value, dict) else value
    if not isinstance(listed, list) or not all(isinstance(item, dict) for item in listed):
        raise RowError(f"{what} must be a list of objects")
    return listed


def _content(value: Any) -> str:
    if not isinstance(value, list):
        return _text(value, "a message's content")
    for part in value:
        if not isinstance(part, dict) or part.get("type", "text") != "text":
            raise RowError(f"a message has a part that is not text: {json.dumps(part, default=str)[:40]}")
    return "".join(_text(part.get("text"), "a part of a message") for part in value)


def _take_weight(message: Message, notes: Notes) -> float:
    given = [message.pop(key) for key in ("weight", "train") if key in message]
    if not all(isinstance(weight, int | float) and 0 <= weight < 1e30 for weight in given):
        raise RowError(f"a message's weight must be a number from 0 up, not {given[0]!r}")
    if message["role"] == "assistant":
        return float(math.prod(given))
    if given and all(given):
        notes.add(f"only replies are targets, so the weight of a '{message['role']}' message is not used")
    return 0


def _message(turn: dict[str, Any], notes: Notes) -> tuple[Message, float]:
    rest = {key: value for key, value in turn.items() if value is not None and value != []}
    speaker = rest.pop("role" if "role" in rest else "from", None)
    content = rest.pop("content" if "content" in rest else "value", None)
    if not isinstance(speaker, str):
        raise RowError('each message needs a "role"')
    speaker = speaker.strip().lower()
    role = ROLES.get(speaker, speaker)
    if role not in USUAL_ROLES:
        notes.add(f"the role '{role}' is not the assistant's, so its messages are no targets")
    if speaker == "function_call":  # ShareGPT's
        rest["function_call"], content = content, None
    if "function_call" in rest:
        calls = _objects(rest.pop("function_call"), "a function_call")
        rest["tool_calls"] = [{"type": "function", "function": call} for call in calls]
    if "tool_calls" in rest:
        rest["tool_calls"] = _objects(rest["tool_calls"], '"tool_calls"')
    elif content is None:
        raise RowError('each message needs a "content", unless it has "tool_calls"')
    if role == "tool" and not isinstance(content, str) and not _has_text_parts(content):
        content = json.dumps(content, ensure_ascii=False, default=str)
    message = {"role": role, "content": "" if content is None else _content(content), **rest}
    return message, _take_weight(message, notes)


def _has_text_parts(content: Any) -> bool:
    return isinstance(content, list) and all(isinstance(part, dict) and "text" in part for part in content)


class _Row:
    """Its fields are taken out as they are used, so that the rest can be named."""

    def __init__(self, record: Any, notes: Notes) -> None:
        if not isinstance(record, dict):
            raise RowError(f"a row must be an object: {LAYOUTS}")
        self.notes, self._names = notes, list(record)
        self._fields = {key: value for key, value in record.items() if value is not None}

    def has(self, *spellings: str) -> bool:
        return any(name in self._fields for name in spellings)

    def take(self, *spellings: str) -> Any:
        return next((self._fields.pop(name) for name in spellings if name in self._fields), None)

    def refusal(self) -> RowError:
        return RowError(f"{LAYOUTS}; it has {', '.join(map(json.dumps, self._names[:12])) or 'no fields'}")

    def name_the_rest(self) -> None:
        for name in self._fields:
            self.notes.add(f"the field '{name}' is not used")

    def turns(self, value: Any, role: str, what: str) -> Conversation:
        """Text is one message, in that role."""
        listed = (
            _objects(value, what)
            if isinstance(value, list | dict)
            else [{"role": role, "content": _text(value, what)}]
        )
        read = [_message(turn, self.notes) for turn in listed]
        return Conversation([message for message, _ in read], [weight for _, weight in read])

    def _history(self) -> list[Message]:
        """Alpaca's: earlier pairs of an instruction and its reply."""
        pairs = _parsed(self.take("history") or [], '"history"')
        if not isinstance(pairs, list) or not all(
            isinstance(pair, list) and len(pair) == 2 for pair in pairs
        ):
            raise RowError('"history" must be a list of pairs')
        roles = ("user", "assistant")
        return [
            {"role": role, "content": text} for pair in pairs for role, text in zip(roles, pair, strict=True)
        ]

    def take_turns(self) -> Conversation:
        return self.turns(_objects(self.take(*TURNS), "the messages"), "", "the messages")

    def take_prompt(self) -> Conversation:
        """Any replies in it are only context."""
        prompt = self.take(*PROMPT)
        if isinstance(prompt, str) and (context := self.take(*CONTEXT)) not in (None, ""):
            prompt += "\n\n" + _text(context, "the input")
        messages = (
            self.turns(self._history(), "", '"history"').messages
            + self.turns(prompt, "user", "the prompt").messages
        )
        return Conversation(messages, [0] * len(messages))

    def take_completion(self) -> Conversation:
        completion = self.turns(self.take(*COMPLETION), "assistant", "the completion")
        if completion.messages and (reasoning := self.take(*REASONING)):
            completion.messages[-1]["reasoning_content"] = _text(reasoning, "the reasoning")
        return completion

    def take_opening(self, rest: Conversation) -> Conversation:
        """The system prompt, unless the rest has its own, and the template's settings."""
        settings = _parsed(self.take("chat_template_kwargs") or {}, '"chat_template_kwargs"')
        if not isinstance(settings, dict):
            raise RowError('"chat_template_kwargs" must be an object')
        settings = {name: value for name, value in settings.items() if value is not None}
        if tools := _objects(self.take("tools") or [], '"tools"'):
            settings["tools"] = tools
        has_own = bool(rest.messages) and rest.messages[0]["role"] == "system"
        system = None if has_own else self.take(*SYSTEM)
        return replace(self.turns(system or [], "system", "the system prompt"), settings=settings)


def _joined(*parts: Conversation) -> Conversation:
    messages = [message for part in parts for message in part.messages]
    if not any(message["role"] == "assistant" for message in messages[1:]):
        raise RowError("the assistant never replies")
    return Conversation(messages, [weight for part in parts for weight in part.weights], parts[0].settings)


def _as_plain_text(prompt: Conversation, completion: Conversation) -> PlainText:
    if len(prompt.messages) != 1 or len(completion.messages) != 1:
        raise RowError(
            "a conversation needs a chat template, and the model has none; give one with --template"
        )
    return PlainText(prompt.messages[0]["content"], completion.messages[0]["content"])


def _with_prompt(
    row: _Row, prompt: Conversation, completions: list[Conversation], templated: bool
) -> list[Example]:
    if not templated:
        return [_as_plain_text(prompt, completion) for completion in completions]
    opening = row.take_opening(prompt)
    return [_joined(opening, prompt, completion) for completion in completions]


def _before_reply(conversation: Conversation) -> list[Message]:
    return list(takewhile(lambda message: message["role"] != "assistant", conversation.messages))


def _preferences(row: _Row, sides: tuple[str, ...], templated: bool) -> list[Example]:
    given = [row.take(side) for side in sides]
    if all(isinstance(side, str) for side in given) and not row.has(*TURNS, *PROMPT):
        return [PlainText("", side) for side in given]
    replies = [row.turns(value, "assistant", f'"{side}"') for side, value in zip(sides, given, strict=True)]
    if all(reply.messages and reply.messages[0]["role"] == "assistant" for reply in replies):
        if not row.has(*TURNS, *PROMPT):
            raise RowError('"chosen" and "rejected" are replies, so they need a "prompt"')
        turns = row.take_prompt() if row.has(*PROMPT) else row.take_turns()
        return _with_prompt(row, replace(turns, weights=[0] * len(turns.messages)), replies, templated)
    if len({json.dumps(_before_reply(reply), sort_keys=True, default=str) for reply in replies}) > 1:
        row.notes.add(
            "the chosen and the rejected conversation have different prompts, which are then compared too"
        )
    opening = row.take_opening(replies[0])  # each side has the prompt within it
    return [_joined(opening, reply) for reply in replies]


def _instruction(row: _Row, templated: bool) -> list[Example]:
    if row.has(*TURNS):
        turns = row.take_turns()
        return [_joined(row.take_opening(turns), turns)]
    if row.has(*PROMPT) and row.has(*COMPLETION):
        return _with_prompt(row, row.take_prompt(), [row.take_completion()], templated)
    if row.has("chosen"):
        return _preferences(row, ("chosen",), templated)
    if row.has("text") and not row.has(*COMPLETION):
        return [PlainText("", _text(row.take("text"), '"text"'))]
    raise row.refusal()


def read_examples(record: Any, notes: Notes, *, pairs: bool, templated: bool) -> list[Example]:
    """One, or with `pairs` the chosen and then the rejected."""
    row = _Row(record, notes)
    if pairs and not (row.has("chosen") and row.has("rejected")):
        raise RowError('--loss dpo needs "chosen" and "rejected" in every row')
    examples = _preferences(row, ("chosen", "rejected"), templated) if pairs else _instruction(row, templated)
    row.name_the_rest()
    return examples
