"""What was passed over in a file, gathered so that each thing is said once."""

from dataclasses import dataclass, field

MOST_KINDS = 100  # fields named after their row would otherwise fill the memory


class RowError(ValueError):
    """What is wrong with a row. Whoever knows its place adds that."""


@dataclass
class Notes:
    place: str = ""  # of the row in hand, as FILE:LINE
    _found: dict[str, tuple[int, str]] = field(default_factory=dict)

    def add(self, text: str) -> None:
        if text not in self._found and len(self._found) >= MOST_KINDS:
            text = "there is more of this kind"
        times, first = self._found.get(text, (0, self.place))
        self._found[text] = times + 1, first

    def lines(self) -> list[str]:
        return [
            f"{first}: {text}" + (f" ({times:,} times in all)" if times > 1 else "")
            for text, (times, first) in self._found.items()
        ]
