"""A tokenizer.json, as llama.cpp describes a tokenizer."""

import json
import re
import warnings
from collections.abc import Iterator
from typing import Any

from gguf import GGUFWriter, TokenType

from tpcc.conversations.vocabulary import Vocabulary
from tpcc.errors import UnsupportedError

CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
UPPER, LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
LEAD, SPACES = r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
LLAMA3 = rf"{CONTRACTIONS}|{LEAD}\p{{L}}+|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{SPACES}"
CASED = (
    rf"{LEAD}{UPPER}*{LOWER}+%s|{LEAD}{UPPER}+{LOWER}*%s|\p{{N}}%s| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{SPACES}"
)
GPT2 = "the pattern of ByteLevel"
# llama.cpp has its ways of splitting text built in, each under a name. The flag is BPE's ignore_merges.
SPLITTERS = {
    ((GPT2,), False): "gpt-2",
    (("each digit", GPT2), False): "smollm",
    ((LLAMA3,), True): "llama-bpe",
    ((LLAMA3,), False): "dbrx",
    ((LLAMA3.replace("{1,3}", ""),), False): "qwen2",
    ((CASED % (f"{CONTRACTIONS}?", f"{CONTRACTIONS}?", "{1,3}"),), False): "gpt-4o",
    ((CASED % (f"{CONTRACTIONS}?", f"{CONTRACTIONS}?", "{1,3}"),), True): "gpt-4o",
    ((CASED % ("", "", ""),), True): "tekken",
}
BYTE_TOKEN = re.compile(r"<0x[0-9A-F]{2}>")
NEVER_MERGED = -1e9


def _steps(stage: dict[str, Any] | None) -> Iterator[dict[str, Any]]:
    if stage and stage["type"] == "Sequence":
        for inner in stage.get("pretokenizers") or stage.get("normalizers") or []:
            yield from _steps(inner)
    elif stage:
        yield stage


def _refuse(what: str) -> UnsupportedError:
    return UnsupportedError(f"llama.cpp has no tokenizer like this one, with {what}; use --format hf")


def _splits(step: dict[str, Any]) -> list[str]:
    if step["type"] == "ByteLevel" and not step.get("add_prefix_space"):
        return [GPT2] if step.get("use_regex", True) else []
    if step["type"] == "Digits" and step["individual_digits"]:
        return ["each digit"]
    keeps_matches = (step.get("behavior"), step.get("invert")) in (("Isolated", False), ("Removed", True))
    if step["type"] == "Split" and keeps_matches and "Regex" in step["pattern"]:
        return [step["pattern"]["Regex"].replace("\r", r"\r").replace("\n", r"\n")]
    raise _refuse(f"the pre-tokenizer {json.dumps(step)}")


def _merges(model: dict[str, Any]) -> list[list[str]]:
    return [merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"]]


def _add_byte_level(writer: GGUFWriter, description: dict[str, Any]) -> None:
    for step in _steps(description["normalizer"]):
        if step["type"] != "NFC":  # which most text is in already
            raise _refuse(f"the normalizer {step['type']}")
    splits = tuple(split for step in _steps(description["pre_tokenizer"]) for split in _splits(step))
    name = SPLITTERS.get((splits, bool(description["model"].get("ignore_merges"))))
    if not name:
        raise _refuse(f"text split by {' and '.join(splits) or 'nothing'}")
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(name)
    writer.add_token_merges([" ".join(pair) for pair in _merges(description["model"])])


def _adds_space(step: dict[str, Any]) -> bool:
    """Refuses a step that is not one of SentencePiece's."""
    if step["type"] == "Metaspace":
        return bool(step.get("prepend_scheme") != "never")
    is_of_spaces = step["type"] in ("Replace", "Split") and step["pattern"] == {"String": " "}
    if step["type"] != "Prepend" and not is_of_spaces:
        raise _refuse(f"the step {json.dumps(step)}")
    return bool(step["type"] == "Prepend")


def _add_sentencepiece(writer: GGUFWriter, description: dict[str, Any], tokens: list[str]) -> None:
    """llama.cpp joins the pair whose token scores best, so a token's score is the rank of its first merge."""
    ranks: dict[str, int] = {}
    for rank, pair in enumerate(_merges(description["model"])):
        ranks.setdefault("".join(pair), rank)
    steps = [*_steps(description["normalizer"]), *_steps(description["pre_tokenizer"])]
    writer.add_tokenizer_model("llama")
    writer.add_tokenizer_pre("default")
    writer.add_token_scores([-float(ranks[token]) if token in ranks else NEVER_MERGED for token in tokens])
    writer.add_add_space_prefix(any(list(map(_adds_space, steps))))


def _list_tokens(
    vocabulary: Vocabulary, model: dict[str, Any], size: int
) -> tuple[list[str], list[TokenType]]:
    """One for each of the model's rows."""
    if vocabulary.size() > size:
        warnings.warn(
            f"the tokenizer's tokens from number {size} on are left out, as the model has no rows for them",
            stacklevel=1,
        )
    added = vocabulary.tokenizer.get_added_tokens_decoder()
    tokens, kinds = [], []
    for number in range(size):
        token = vocabulary.tokenizer.id_to_token(number)
        if token is None:
            token, kind = f"[PAD{number}]", TokenType.UNUSED
        elif token == model.get("unk_token") and model.get("byte_fallback"):
            kind = TokenType.UNKNOWN
        elif number in added and added[number].special:
            kind = TokenType.CONTROL
        elif number in added:  # llama.cpp looks for these in the text as it is given
            token, kind = (
                token.replace("▁", " ") if model.get("byte_fallback") else token,
                TokenType.USER_DEFINED,
            )
        else:
            kind = (
                TokenType.BYTE
                if model.get("byte_fallback") and BYTE_TOKEN.fullmatch(token)
                else TokenType.NORMAL
            )
        tokens.append(token)
        kinds.append(kind)
    return tokens, kinds


def _add_special_tokens(writer: GGUFWriter, vocabulary: Vocabulary, size: int) -> None:
    """llama.cpp stops at three tokens of a file's choosing, and at others that it knows by their text."""
    bos, eos = vocabulary.id_of("bos_token"), vocabulary.id_of("eos_token")
    stops = [eos, vocabulary.end_of_turn(), *vocabulary.generation_config()["eos_token_id"]]
    stops = [token for token in dict.fromkeys(stops) if token is not None]
    chosen = [
        (writer.add_bos_token_id, bos),
        (writer.add_unk_token_id, vocabulary.id_of("unk_token")),
        (writer.add_pad_token_id, vocabulary.id_of("pad_token")),
        *zip(
            (writer.add_eos_token_id, writer.add_eot_token_id, writer.add_eom_token_id), stops, strict=False
        ),
    ]
    for add, token in chosen:
        if token is not None and token < size:
            add(token)
    if stops[3:]:
        warnings.warn(f"GGUF names three stop tokens, so llama.cpp may not stop at {stops[3:]}", stacklevel=1)
    around = vocabulary.tokenizer.encode("a")
    writer.add_add_bos_token(around.sequence_ids[0] is None)
    writer.add_add_eos_token(around.sequence_ids[-1] is None)


def add_tokenizer(writer: GGUFWriter, vocabulary: Vocabulary, size: int) -> None:
    description = json.loads(vocabulary.tokenizer.to_str())
    model = description["model"]
    if model["type"] != "BPE":
        raise _refuse(f"a {model['type']} model")
    tokens, kinds = _list_tokens(vocabulary, model, size)
    if any(step["type"] == "ByteLevel" for step in _steps(description["pre_tokenizer"])):
        _add_byte_level(writer, description)
    elif model.get("byte_fallback"):
        _add_sentencepiece(writer, description, tokens)
    else:
        raise _refuse("BPE that is neither of bytes nor falls back on them")
    writer.add_token_list(tokens)
    writer.add_token_types(kinds)
    _add_special_tokens(writer, vocabulary, size)
    if template := vocabulary.template:
        named = [{"name": name, "template": text} for name, text in template.variants.items()]
        writer.add_chat_template(named if len(named) > 1 else named[0]["template"])
