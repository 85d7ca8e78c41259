"""A model's tokenizer with its special tokens, chat template and stop tokens, as its folder has them."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer

from tpcc.conversations.template import Template
from tpcc.errors import BadInputError
from tpcc.text import TokenizerSource

TEMPLATE_FILE, GENERATION_FILE = "chat_template.jinja", "generation_config.json"
TOKEN_TRAITS = ("single_word", "lstrip", "rstrip", "normalized", "special")


def read_json(path: Path) -> dict[str, Any]:
    """Empty if there is no such file."""
    try:
        value = json.loads(path.read_bytes()) if path.exists() else {}
    except ValueError as error:
        raise BadInputError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise BadInputError(f"{path} must hold an object")
    return value


def as_json(value: Any) -> bytes:
    return (json.dumps(value, indent=2, ensure_ascii=False) + "\n").encode()


def read_template(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise BadInputError(f"{path} is not UTF-8 text") from None


def _content(token: Any) -> Any:
    return token.get("content") if isinstance(token, dict) else token


class Vocabulary:
    def __init__(self, folder: Path, tokenizer: Any = None) -> None:
        if tokenizer is None and not (folder / "tokenizer.json").exists():
            raise BadInputError(
                f"{folder} has no tokenizer.json; transformers writes one, with "
                "AutoTokenizer.from_pretrained(FOLDER).save_pretrained(FOLDER)"
            )
        self.folder = folder
        self.tokenizer: Tokenizer = tokenizer or TokenizerSource(folder).tokenizer
        self._config = read_json(folder / "tokenizer_config.json")
        older = (
            {} if "added_tokens_decoder" in self._config else read_json(folder / "special_tokens_map.json")
        )
        named = {
            key: _content(value) for key, value in (self._config | older).items() if key.endswith("_token")
        }
        self.special_tokens = {key: value for key, value in named.items() if isinstance(value, str)}
        self._add_tokens_of_config()
        self.template = self._own_template()

    def _add_tokens_of_config(self) -> None:
        """transformers keeps these whole, even where tokenizer.json does not."""
        known = set(self.added_tokens())
        for _, token in sorted(
            self._config.get("added_tokens_decoder", {}).items(), key=lambda item: int(item[0])
        ):
            if token["content"] not in known:
                traits = {trait: token[trait] for trait in TOKEN_TRAITS if trait in token}
                self.tokenizer.add_tokens([AddedToken(token["content"], **traits)])
        known = set(self.added_tokens())
        self.tokenizer.add_special_tokens(
            [token for token in self.special_tokens.values() if token not in known]
        )

    def _own_template(self) -> Template | None:
        file = self.folder / TEMPLATE_FILE
        found = read_template(file) if file.exists() else self._config.get("chat_template")
        found = found or read_json(self.folder / "chat_template.json").get("chat_template")
        if not found:
            return None
        variants = {"default": found} if isinstance(found, str) else {v["name"]: v["template"] for v in found}
        if (for_tools := self.folder / "additional_chat_templates" / "tool_use.jinja").exists():
            variants["tool_use"] = read_template(for_tools)
        if "default" not in variants:
            raise BadInputError(
                f"{self.folder} has several chat templates, and no default; give one with --template"
            )
        return Template(variants, self.special_tokens, str(self.folder))

    def use_template(self, source: str | None, origin: str) -> None:
        self.template = Template({"default": source}, self.special_tokens, origin) if source else None

    def added_tokens(self) -> dict[str, int]:
        return {token.content: number for number, token in self.tokenizer.get_added_tokens_decoder().items()}

    def add_special_tokens(self, tokens: Sequence[str]) -> list[int]:
        """The ids of those that are new."""
        new = [token for token in dict.fromkeys(tokens) if self.tokenizer.token_to_id(token) is None]
        self.tokenizer.add_special_tokens([token for token in tokens if token not in self.added_tokens()])
        added = self.added_tokens()
        return [added[token] for token in new]

    def size(self) -> int:
        return int(max(self.tokenizer.get_vocab().values(), default=-1)) + 1

    def id_of(self, role: str) -> int | None:
        """As in id_of("eos_token")."""
        token = self.special_tokens.get(role)
        return None if token is None else self.tokenizer.token_to_id(token)

    def end_of_turn(self) -> int | None:
        """The token with which the template ends a reply, or without a template the EOS."""
        if not self.template:
            return self.id_of("eos_token")
        found = self.pattern_of_marks().search(self.template.endings()[0])
        return self.tokenizer.token_to_id(found.group()) if found else None

    def generation_config(self) -> dict[str, Any]:
        """The folder's, with the end of a turn among its stop tokens."""
        config = read_json(self.folder / "config.json")
        settings = read_json(self.folder / GENERATION_FILE)
        places = (settings, config, config.get("text_config", {}), {"eos_token_id": self.id_of("eos_token")})
        given: Any = next(
            (place["eos_token_id"] for place in places if place.get("eos_token_id") is not None), []
        )
        stops = [*(given if isinstance(given, list) else [given]), self.end_of_turn()]
        settings.pop("_from_model_config", None)  # or transformers may prefer config.json's
        return settings | {"eos_token_id": [token for token in dict.fromkeys(stops) if token is not None]}

    def files(self) -> dict[str, bytes]:
        """Those that give a folder this tokenizer, template and stop tokens."""
        config = {key: value for key, value in self._config.items() if key != "chat_template"} | {
            key: value
            for key, value in self.special_tokens.items()
            if _content(self._config.get(key)) != value
        }
        config.setdefault("tokenizer_class", "PreTrainedTokenizerFast")
        if "added_tokens_decoder" in config:
            config["added_tokens_decoder"] = {
                str(number): {"content": token.content}
                | {trait: getattr(token, trait) for trait in TOKEN_TRAITS}
                for number, token in sorted(self.tokenizer.get_added_tokens_decoder().items())
            }
        files = {
            "tokenizer.json": self.tokenizer.to_str().encode(),
            GENERATION_FILE: as_json(self.generation_config()),
        }
        variants = self.template.variants if self.template else {}
        if len(variants) == 1:
            files[TEMPLATE_FILE] = variants["default"].encode()
        elif variants:
            config["chat_template"] = [{"name": name, "template": text} for name, text in variants.items()]
        return files | {"tokenizer_config.json": as_json(config)}

    def pattern_of_marks(self) -> re.Pattern[str]:
        """Matches any added token that is not just space."""
        marks = sorted((token for token in self.added_tokens() if token.strip()), key=len, reverse=True)
        return re.compile("|".join(map(re.escape, marks)) or r"(?!)")
