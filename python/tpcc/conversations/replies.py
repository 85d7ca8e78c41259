"""Finds each reply in a rendered conversation: from the end of its header through its end token."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from os.path import commonprefix
from typing import Any

from tpcc.conversations.examples import REASONING, Conversation, Message
from tpcc.conversations.notes import Notes, RowError
from tpcc.conversations.template import GENERATION_END, GENERATION_START, Template, without_marks
from tpcc.conversations.vocabulary import Vocabulary

ANCHOR = "zqAnchor7qz"  # no template changes it, whether it trims, escapes or splits
NO_REASONING = (
    "the chat template leaves out a reply's reasoning, as many do for all but the last; "
    "to train on it, end a row with that reply"
)
NO_CALLS = "the chat template leaves out tool calls; give one that has them with --template"


@dataclass(frozen=True)
class Span:
    start: int
    end: int
    weight: float


def _calls(message: Message) -> list[dict[str, Any]]:
    calls = (call.get("function", call) for call in message.get("tool_calls", []))
    return [call for call in calls if isinstance(call, dict)]


def _with_parsed_arguments(message: Message) -> Message:
    """OpenAI's files have them as a string of JSON, and most templates expect an object."""

    def parsed(call: Any) -> Any:
        if not isinstance(call, dict):
            return call
        if "function" in call:
            return call | {"function": parsed(call["function"])}
        try:
            return call | {"arguments": json.loads(call["arguments"])}
        except (KeyError, TypeError, ValueError):
            return call

    return (
        message | {"tool_calls": list(map(parsed, message["tool_calls"]))}
        if "tool_calls" in message
        else message
    )


def _with_null_content(message: Message) -> Message:
    """Some templates look for calls only then."""
    return message | {"content": None} if "tool_calls" in message and not message["content"] else message


def _shows(text: str, piece: Any) -> bool:
    """Templates trim, some quote, and some drop the thinking at a reply's start."""
    piece = str(piece or "").rpartition("</think>")[2].strip()
    return piece in text or json.dumps(piece, ensure_ascii=False)[1:-1] in text


def _shows_calls(text: str, messages: list[Message]) -> bool:
    for call in (call for message in messages for call in _calls(message)):
        arguments = call.get("arguments")
        is_quoted_twice = isinstance(arguments, str) and json.dumps(arguments, ensure_ascii=False) in text
        if is_quoted_twice or not _shows(text, call.get("name")):
            return False
    return True


def _length_of_header(prompt: str, text: str) -> int:
    """A prompt may open the thinking that a reply does not have, and then they part within a tag."""
    if text.startswith(prompt):
        return len(prompt)
    return len(re.sub(r"<[^<>\s]*\Z", "", commonprefix([prompt, text])))


class Replies:
    def __init__(self, vocabulary: Vocabulary, template: Template, notes: Notes) -> None:
        self._template, self._notes = template, notes
        self._marks = vocabulary.pattern_of_marks()
        self._reasoning_key = next((key for key in REASONING if template.mentions(key)), None)
        self._closing = self._find_closing()

    def _find_closing(self) -> str:
        """What follows the last reply's end token and no other's, as Phi-3's EOS does."""
        at_end, in_middle = self._template.endings()
        end_token = self._marks.search(at_end)
        return at_end[end_token.end() :] if end_token and not in_middle.startswith(at_end.rstrip()) else ""

    def _with_known_reasoning(self, message: Message) -> Message:
        given = next((key for key in REASONING if key in message), None)
        if not given or not self._reasoning_key or self._reasoning_key in message:
            return message
        return {self._reasoning_key if key == given else key: value for key, value in message.items()}

    def _spellings(self, messages: list[Message]) -> Iterator[list[Message]]:
        messages = list(map(self._with_known_reasoning, messages))
        yield messages
        if any("tool_calls" in message for message in messages):
            parsed = list(map(_with_parsed_arguments, messages))
            yield parsed
            yield list(map(_with_null_content, messages))
            yield list(map(_with_null_content, parsed))

    def render(self, conversation: Conversation) -> tuple[Conversation, str]:
        """In the first spelling whose calls the template shows. The text has its generation marks."""
        refusals = []
        for messages in self._spellings(conversation.messages):
            try:
                text = self._template.render_marked(messages, conversation.settings)
            except RowError as error:
                refusals.append(error)
                continue
            if _shows_calls(text, messages):
                spelled = replace(conversation, messages=messages)
                self._name_what_is_left_out(spelled, without_marks(text))
                return spelled, text
            refusals.append(RowError(NO_CALLS))
        raise refusals[0]

    def _name_what_is_left_out(self, conversation: Conversation, text: str) -> None:
        for message in conversation.messages:
            if not _shows(text, message["content"]):
                self._notes.add(
                    f"the chat template leaves out or rewrites the content of a '{message['role']}' message"
                )
            elif not _shows(
                text, (message["content"] or "").partition("</think>")[0].rpartition("<think>")[2]
            ):
                self._notes.add(NO_REASONING)
            for key in message.keys() - {"role", "content"}:
                if not self._template.mentions(key):
                    self._notes.add(f"the chat template does not use a message's '{key}'")
                elif key in REASONING and not _shows(text, message[key]):
                    self._notes.add(NO_REASONING)
        for name, value in conversation.settings.items():
            tools = (tool.get("function", tool) for tool in (value if name == "tools" else []))
            names = [tool.get("name") for tool in tools if isinstance(tool, dict)]
            if not self._template.mentions(name) or not all(_shows(text, tool) for tool in names):
                self._notes.add(f"the chat template does not use '{name}'")

    def _ends_with_mark(self, text: str) -> bool:
        return any(found.end() == len(text) for found in self._marks.finditer(text, max(len(text) - 100, 0)))

    def _trimmed(self, reply: str) -> str:
        """Space after the end token belongs to the next turn."""
        return reply.rstrip() if self._ends_with_mark(reply.rstrip()) else reply

    def _after_anchor(self, conversation: Conversation, index: int, text: str) -> tuple[int, str, str]:
        """For a template that writes earlier turns otherwise once later ones follow.

        The renderings are lined up at the end of the last message with text before the reply. Gives that
        place in the whole text, and what follows it in the reply's prompt and in the turns through the reply.
        """
        messages, settings = list(conversation.messages), conversation.settings
        for earlier in reversed(range(index)):
            content = messages[earlier]["content"] or ""
            anchored = content.rstrip() + ANCHOR + content[len(content.rstrip()) :]
            marked = [
                *messages[:earlier],
                messages[earlier] | {"content": anchored},
                *messages[earlier + 1 :],
            ]
            whole = self._template.render(marked, settings)
            prompt = self._template.render(marked[:index], settings, opens_reply=True)
            through = self._template.render(marked[: index + 1], settings)
            if whole.replace(ANCHOR, "") == text and all(
                part.count(ANCHOR) == 1 for part in (whole, prompt, through)
            ):
                return whole.index(ANCHOR), prompt.partition(ANCHOR)[2], through.partition(ANCHOR)[2]
        raise RowError("the chat template rewrites earlier turns so much that the replies cannot be located")

    def _start_of_next(self, conversation: Conversation, index: int, text: str) -> int:
        """Where the content of a later message begins, which no reply can reach."""
        messages = conversation.messages
        for later in range(index + 1, len(messages)):
            content = messages[later]["content"] or ""
            space = len(content) - len(content.lstrip())
            anchored = messages[later] | {"content": content[:space] + ANCHOR + content[space:]}
            whole = self._template.render(
                [*messages[:later], anchored, *messages[later + 1 :]], conversation.settings
            )
            if ANCHOR in whole and text.startswith(whole[: whole.index(ANCHOR)]):
                return whole.index(ANCHOR)
        return len(text)

    def _length_of_rewritten(self, alone: str, rest: str) -> int:
        """Of a reply that `rest` begins with, in another form than `alone`, which it has as the last turn.

        It may have lost its thinking, and may end with another token, but its last words are the same.
        """
        end_tokens = self._marks.findall(alone)[-1:] if self._ends_with_mark(alone) else []
        if end_tokens and rest.count(end_tokens[0]) >= (count := alone.count(end_tokens[0])):
            return len(end_tokens[0].join(rest.split(end_tokens[0])[:count])) + len(end_tokens[0])
        body = alone.removesuffix(end_tokens[0]) if end_tokens else alone
        pieces = [piece for piece in re.split(f"({self._marks.pattern})", body) if piece.strip()]
        last_words = re.escape(pieces[-1].rpartition("</think>")[2].lstrip()) if pieces else ""
        found = re.search(last_words + (f"(?:{self._marks.pattern})" if end_tokens else ""), rest)
        return found.end() if found else 0

    def _locate(self, conversation: Conversation, index: int, text: str) -> tuple[int, int]:
        messages, settings = conversation.messages, conversation.settings
        is_last = index == len(messages) - 1
        origin, prompt = 0, self._template.render(messages[:index], settings, opens_reply=True)
        through = text if is_last else self._template.render(messages[: index + 1], settings)
        if not text.startswith(prompt) or not through.startswith(prompt):
            origin, prompt, through = self._after_anchor(conversation, index, text)
        start = origin + _length_of_header(prompt, text[origin:])
        through = self._trimmed(through.removesuffix(self._closing))
        if text.startswith(through, origin):
            return start, origin + len(through)
        alone = through[_length_of_header(prompt, through) :]
        rest = text[start : self._start_of_next(conversation, index, text)]
        return start, start + self._length_of_rewritten(alone, rest)

    def _check(self, message: Message, number: int, text: str, reply: str) -> None:
        content = (message["content"] or "").strip()
        is_bare = not self._marks.sub("", reply).strip()
        if not all(_shows(reply, call.get("name")) for call in _calls(message)):
            raise RowError(NO_CALLS)
        if not reply or (not _shows(reply, content) and (is_bare or _shows(text, content))):
            raise RowError(f"message {number}, a reply, cannot be located in what the chat template writes")
        if not content and "tool_calls" not in message:
            self._notes.add("a reply is empty, so it teaches the model to say nothing")

    def _marked_spans(self, marked: str, text: str) -> Iterator[tuple[int, int]]:
        """A template that closes its block before the end token would never teach the model to stop."""
        place = 0
        for piece in marked.split(GENERATION_END)[:-1]:
            before, _, reply = piece.partition(GENERATION_START)
            start, place = place + len(before), place + len(before) + len(reply)
            closing = None if self._ends_with_mark(reply.rstrip()) else self._marks.match(text, place)
            yield start, closing.end() if closing else place

    def find(self, conversation: Conversation) -> tuple[str, list[Span]]:
        conversation, marked = self.render(conversation)
        text, messages = without_marks(marked), conversation.messages
        replies = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
        is_marked = self._template.marks_replies and marked.count(GENERATION_START) == len(replies)
        given = dict(zip(replies, self._marked_spans(marked, text), strict=False)) if is_marked else {}
        spans = []
        for index in replies:
            message, weight = messages[index], conversation.weights[index]
            if weight and not index:
                self._notes.add("a reply that opens its conversation has no prompt, and is no target")
            if not weight or not index:
                continue
            start, end = given.get(index) or self._locate(conversation, index, text)
            self._check(message, index + 1, text, text[start:end])
            spans.append(Span(start, end, weight))
        return text, spans
