"""What the user is told of a reading: the fields taken, and what was skipped and why."""

from collections import defaultdict

from nanogpt_gpu.data.wording import counted, listed

MOST_SHOWN = 5  # of the names in a note, and of the notes on files that could not be read


class Notes:
    def __init__(self) -> None:
        self.unread: list[str] = []  # why, for each file that could not be read
        # The names are a dict's keys, to keep each once and in order.
        self._taken: dict[str, dict[str, None]] = defaultdict(dict)
        self._skipped: dict[str, dict[str, None]] = defaultdict(dict)

    def add(self, what: str, name: str) -> None:
        self._taken[what][name] = None

    def skip(self, reason: str, name: str) -> None:
        self._skipped[reason][name] = None

    def lines(self) -> list[str]:
        lines = [f"{what}: {listed(names, MOST_SHOWN)}." for what, names in self._taken.items()]
        lines += [f"Skipped ({why}): {listed(names, MOST_SHOWN)}." for why, names in self._skipped.items()]
        lines += [f"Skipped a file. {message}" for message in self.unread[:MOST_SHOWN]]
        if len(self.unread) > MOST_SHOWN:
            lines.append(f"Skipped {counted(len(self.unread) - MOST_SHOWN, 'more file')} that could not be read.")
        return lines
