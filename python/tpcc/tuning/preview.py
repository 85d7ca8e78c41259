"""--preview: the first rows as the model will see them."""

from itertools import groupby

from tpcc.conversations.prepared import Prepared
from tpcc.conversations.tokenizing import Tokens
from tpcc.conversations.vocabulary import Vocabulary

OPEN, CLOSE = "«", "»"


def _marked(tokens: Tokens, vocabulary: Vocabulary) -> str:
    """Each stretch is decoded after those before it, since that can change its first space."""
    pieces, end, shown = [], 0, 0
    for weight, stretch in groupby(tokens.weights.tolist()):
        end += len(list(stretch))
        text = vocabulary.tokenizer.decode(tokens.ids[:end].tolist(), skip_special_tokens=False)
        piece, shown = text[shown:], len(text)
        pieces.append(f"{OPEN}{piece}{CLOSE}{'' if weight == 1 else f'×{weight:g}'}" if weight else piece)
    return "".join(pieces)


def describe_data(data: Prepared, max_length: int) -> str:
    counts = data.counts
    return (
        f"{counts.rows:,} rows, {counts.tokens:,} tokens and {counts.targets:,} targets; the longest has "
        f"{data.sequences['length'].max():,} tokens; at --max-length {max_length}, "
        f"{counts.truncated:,} truncated "
        f"and {counts.dropped:,} dropped"
    )


def preview(data: Prepared, vocabulary: Vocabulary, rows: int, max_length: int) -> None:
    print(f"Targets are within {OPEN} and {CLOSE}. Whatever follows a row's last target is left out.")
    for number in range(min(rows, data.counts.rows)):
        sequences = data.row(number)
        for side, tokens in zip(
            [""] if len(sequences) == 1 else [", chosen", ", rejected"], sequences, strict=True
        ):
            print(
                f"\n--- row {number + 1}{side}: {len(tokens.ids):,} tokens, "
                f"{(tokens.weights > 0).sum():,} targets"
            )
            print(_marked(tokens, vocabulary))
    print(f"\n{describe_data(data, max_length)}")
