"""Reading and tokenizing one large text file: time, peak memory, and the speed of the `tokenizers` library alone.

python benchmarks/tokenizing.py [--megabytes 1000] [--tokenizer bpe|char|PATH] [--seed-text FILE]
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from itertools import islice
from pathlib import Path
from typing import TypeVar

import numpy as np

from nanogpt_gpu.data.batches import training_batches
from nanogpt_gpu.data.corpus import Source, bpe_sample, read, tokenize
from nanogpt_gpu.data.split import in_order, split
from nanogpt_gpu.data.tokenizers.library import LibraryTokenizer

T = TypeVar("T")

LIBRARY_SAMPLE = 100_000_000  # characters
PIECES_AT_ONCE = 256


def write_text(path: Path, megabytes: int, seed_text: Source) -> None:
    """The lines of `seed_text`, in a new order each time round."""
    lines = np.array("".join(in_order(seed_text).sample(10_000_000)).encode().splitlines(keepends=True), object)
    rng = np.random.default_rng(0)
    with path.open("wb") as file:
        while file.tell() < megabytes * 1e6:
            file.write(b"".join(rng.permutation(lines)))


def library_speed(source: Source, tokenizer: LibraryTokenizer) -> float:
    """Bytes a second through the library's fastest call, with the text at hand and the ids thrown away."""
    from tokenizers import Tokenizer

    library, pieces = Tokenizer.from_str(tokenizer.tokenizer_json), in_order(source).sample(LIBRARY_SAMPLE)
    size = seconds = 0.0
    while batch := list(islice(pieces, PIECES_AT_ONCE)):
        start = time.perf_counter()
        library.encode_batch_fast(batch)
        seconds += time.perf_counter() - start
        size += len("".join(batch).encode())
    return size / seconds


def peak_memory() -> str:
    try:
        lines = Path("/proc/self/status").read_text().splitlines()
    except OSError:
        return "not known on this system"
    return next(f"{int(line.split()[1]) * 1024 / 1e6:.0f} MB" for line in lines if line.startswith("VmHWM"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--megabytes", type=int, default=1000)
    parser.add_argument("--tokenizer", default="bpe")
    parser.add_argument("--seed-text", nargs="*", default=[], help="default: the documentation inside Python")
    options = parser.parse_args()
    rows: dict[str, float] = {}

    def timed(step: str, work: Callable[[], T]) -> T:
        start = time.perf_counter()
        result = work()
        rows[step] = time.perf_counter() - start
        return result

    with tempfile.TemporaryDirectory() as folder:
        write_text(path := Path(folder) / "text.txt", options.megabytes, read(options.seed_text))
        source = timed("Reading", lambda: read([path]))
    if options.tokenizer == "bpe":
        tokenizer = timed("Learning a vocabulary", lambda: LibraryTokenizer.train(bpe_sample(split(source)[0]), 4096))
    else:
        tokenizer = "char" if options.tokenizer == "char" else Path(options.tokenizer)
    corpus = timed("Tokenizing", lambda: tokenize(source, None, tokenizer))
    for _ in islice(training_batches(corpus.training, 64, 1024, seed=0), 2000):  # these touch pages all over the file
        pass

    peak = peak_memory()
    if isinstance(corpus.tokenizer, LibraryTokenizer):
        rows["The library alone, scaled from a sample"] = source.bytes / library_speed(source, corpus.tokenizer)
    print(f"{corpus.description}\n\n| Step | Seconds | MB/s |\n| --- | ---: | ---: |")
    for step, seconds in rows.items():
        print(f"| {step} | {seconds:.1f} | {source.bytes / seconds / 1e6:.1f} |")
    print(f"\nPeak resident memory, with 2,000 batches drawn: {peak}")


if __name__ == "__main__":
    main()
