"""Small tokenizers in the styles of the real ones, trained on this project's manual."""

import json
from pathlib import Path

from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

ROOT = Path(__file__).resolve().parents[2]
MIXED = (
    "Hello,  wOrld! I'LL pay $1234567.50 — it's naïve/café.\n\n\tПривет, мир; Καλημέρα "
    "你好，世界。こんにちは 안녕 "
    "مرحبا שלום नमस्ते สวัสดี 🙂👩‍💻  x=f(y)\r\n   end "
)
SPECIAL = ["<unk>", "<s>", "</s>", "<|user|>", "<|assistant|>", "<|end|>"]
TEMPLATE = (
    "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
SIZE = 700

ENDINGS, SPACES = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)", r"\s*[\r\n]+|\s+(?!\S)|\s+"
WORDS = ENDINGS + r"|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}DIGITS| ?[^\s\p{L}\p{N}]+[\r\n]*|" + SPACES
CASED = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+ENDING|"
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*ENDING|"
    r"\p{N}DIGITS| ?[^\s\p{L}\p{N}]+[\r\n/]*|" + SPACES
)
PATTERNS = {
    "llama3": WORDS.replace("DIGITS", "{1,3}"),
    "olmo2": WORDS.replace("DIGITS", "{1,3}"),
    "qwen": WORDS.replace("DIGITS", ""),
    "phi4": CASED.replace("ENDING", ENDINGS + "?").replace("DIGITS", "{1,3}"),
    "tekken": CASED.replace("ENDING", "").replace("DIGITS", ""),
}


def corpus():
    return [*(ROOT / "docs" / "models.md").read_text().split("\n"), *[MIXED[:90]] * 40]


def of_bytes(style):
    tokenizer = Tokenizer(models.BPE(ignore_merges=style in ("llama3", "tekken")))
    steps = [pre_tokenizers.Digits(individual_digits=True)] if style == "smollm" else []
    steps += [pre_tokenizers.Split(Regex(PATTERNS[style]), "isolated")] if style in PATTERNS else []
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=style not in PATTERNS)
    tokenizer.pre_tokenizer, tokenizer.decoder = (
        pre_tokenizers.Sequence([*steps, to_bytes]),
        decoders.ByteLevel(),
    )
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=SIZE, special_tokens=SPECIAL, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(corpus(), trainer)
    return tokenizer


def sentencepiece(style):
    """Converted from SentencePiece, a tokenizer has a merge for every way to split each token."""
    learner = Tokenizer(models.BPE())
    learner.pre_tokenizer = pre_tokenizers.Metaspace()
    learner.train_from_iterator(
        corpus(), trainers.BpeTrainer(vocab_size=SIZE - 256 - len(SPECIAL), show_progress=False)
    )
    learnt = sorted(learner.get_vocab(), key=learner.token_to_id)
    ids = {
        token: at for at, token in enumerate([*SPECIAL, *(f"<0x{byte:02X}>" for byte in range(256)), *learnt])
    }
    merges = [
        (t[:cut], t[cut:]) for t in learnt for cut in range(1, len(t)) if t[:cut] in ids and t[cut:] in ids
    ]
    tokenizer = Tokenizer(models.BPE(ids, merges, unk_token="<unk>", fuse_unk=True, byte_fallback=True))
    prefix = [normalizers.Prepend("▁")] if style == "llama2" else []
    tokenizer.normalizer = normalizers.Sequence([*prefix, normalizers.Replace(" ", "▁")])
    steps = [
        decoders.Replace("▁", " "),
        decoders.ByteFallback(),
        decoders.Fuse(),
        decoders.Strip(" ", len(prefix), 0),
    ]
    tokenizer.decoder = decoders.Sequence(steps)
    tokenizer.add_special_tokens(SPECIAL)
    return tokenizer


def save_tokenizer(style, folder, template=TEMPLATE):
    tokenizer = sentencepiece(style) if style in ("llama2", "gemma") else of_bytes(style)
    if style in ("llama2", "gemma", "llama3", "tekken"):
        tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    Path(folder).mkdir(exist_ok=True)
    tokenizer.save(str(Path(folder, "tokenizer.json")))
    config = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>", "pad_token": "<unk>"}
    config |= {"chat_template": template, "tokenizer_class": "PreTrainedTokenizerFast"}
    Path(folder, "tokenizer_config.json").write_text(json.dumps(config))
    return tokenizer
