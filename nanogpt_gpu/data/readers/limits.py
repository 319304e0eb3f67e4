"""Limits on input, set above what real data needs, so that a damaged or hostile file is refused quickly."""

from nanogpt_gpu.errors import UserError

RECORD = 32_000_000  # characters in a row or a JSON value. Plain text is not a record, and has no limit.
CONVERSATION = 2_000_000  # characters. A conversation is tokenized whole.
NESTING = 100  # of JSON, and of folders
ARCHIVE_NESTING = 4
# A file may unpack to this many times its size, plus this many bytes. Text shrinks to a third or a tenth.
EXPANSION, FREE_EXPANSION = 100, 64_000_000
PICKLE = 16_000_000  # bytes


def record_too_long(name: str, line: int) -> UserError:
    return UserError(
        f"{name} has a record of more than {RECORD:,} characters at line {line:,}. Look there for a quote that is "
        "never closed. Otherwise save one record a line, as JSON Lines, or each long text as a file of its own."
    )


class Allowance:
    """The bytes that one file on disk may still unpack to, however its archives are nested."""

    def __init__(self, name: str, size: int) -> None:
        self.name, self.left = name, FREE_EXPANSION + EXPANSION * size

    def spend(self, size: int) -> None:
        self.left -= size
        if self.left < 0:
            raise UserError(
                f"{self.name} unpacks to more than {EXPANSION} times its size, which real text does not. "
                "If you trust it, unpack it yourself and name the result."
            )
