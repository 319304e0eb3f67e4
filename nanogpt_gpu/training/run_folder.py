"""A run's folder. One process holds it at a time, and writes its large files on a second thread."""

import json
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from itertools import count, takewhile
from pathlib import Path
from typing import Self

from filelock import FileLock, Timeout

from nanogpt_gpu.errors import UserError
from nanogpt_gpu.formats.files import replacing
from nanogpt_gpu.formats.model_file import MODEL_FILE, RUNS, STATE_FILE

METRICS_FILE, CURVE_FILE, LOCK_FILE = "metrics.jsonl", "loss.png", ".lock"
RUN_FILES = (STATE_FILE, MODEL_FILE, METRICS_FILE, CURVE_FILE)
Metrics = dict[str, float]


def refuse_if_taken(path: Path) -> None:
    if any((path / name).exists() for name in RUN_FILES):
        raise UserError(
            f"{path} already holds a run, which is never overwritten. "
            "Go on with it by adding --resume, or choose another --out-dir."
        )


def resumable(out_dir: Path | None) -> Path:
    """`out_dir`, or else the newest run."""
    if out_dir is None:
        newest = max(RUNS.glob(f"*/{STATE_FILE}"), key=lambda path: path.stat().st_mtime, default=None)
        if newest is None:
            raise UserError(f"There is no run to resume under {RUNS}/. Name its folder with --out-dir.")
        return newest.parent
    if not (out_dir / STATE_FILE).exists():
        has_model = (out_dir / MODEL_FILE).exists()
        cure = f"Start from its model with --init-from {out_dir}" if has_model else "Check --out-dir, or drop --resume"
        raise UserError(f"{out_dir} has no {STATE_FILE}, so there is nothing to resume. {cure}.")
    return out_dir


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._lock = FileLock(path / LOCK_FILE)  # the system releases it, however the process ends
        self._saver = ThreadPoolExecutor(1, thread_name_prefix="saver")
        self._saving: list[Future[None]] = []
        self._is_new = not path.exists()
        try:
            path.mkdir(parents=True, exist_ok=True)
            self._lock.acquire(blocking=False)
        except Timeout:
            raise UserError(f"Another process is training in {path}. Stop it, or choose another --out-dir.") from None
        except OSError as error:
            raise UserError(f"Cannot write the run to {path}: {error.strerror}. Choose another --out-dir.") from None

    @classmethod
    def new(cls, out_dir: Path | None, name: str) -> "RunFolder":
        """Claim `out_dir`, or else the first free `runs/NAME-N`."""
        folder = cls(out_dir or _unused(name))
        folder._is_new |= out_dir is None
        try:
            refuse_if_taken(folder.path)
        except UserError:
            folder._lock.release()
            raise
        return folder

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.finish()
        self._lock.release()

    def finish(self) -> None:
        """Let the writes that have been asked for end, whether or not they succeed."""
        self._saver.shutdown()

    def discard(self) -> None:
        """A run that failed before it had anything to show must not hold the folder."""
        self._lock.release()
        with suppress(OSError):  # something else has been put there
            for name in (STATE_FILE, METRICS_FILE, LOCK_FILE):
                (self.path / name).unlink(missing_ok=True)
            if self._is_new:
                self.path.rmdir()

    def metrics_until(self, step: int) -> list[Metrics]:
        """Drop the lines that a killed run wrote after its last save, and give the rest."""
        path = self.path / METRICS_FILE
        lines = path.read_text("utf-8").split("\n")[:-1] if path.exists() else []  # the last may be half written
        with self._writing(METRICS_FILE), replacing(path) as draft:
            kept = list(takewhile(lambda entry: entry["step"] <= step, _entries(lines)))
            draft.write_text("".join(json.dumps(entry) + "\n" for entry in kept), "utf-8")
        return kept

    def log(self, entry: Metrics) -> None:
        with self._writing(METRICS_FILE), (self.path / METRICS_FILE).open("a", encoding="utf-8") as file:
            print(json.dumps(entry), file=file)

    def write(self, name: str, writer: Callable[[Path], None]) -> None:
        with self._writing(name):
            writer(self.path / name)

    def write_later(self, name: str, writer: Callable[[Path], None]) -> None:
        """Files are written in the order asked, and none after one that failed."""
        self.wait(leaving=1)
        earlier = self._saving[:]

        def write() -> None:
            if not any(job.exception() for job in earlier):
                self.write(name, writer)

        self._saving.append(self._saver.submit(write))

    def wait(self, leaving: int = 0) -> None:
        """Until at most `leaving` files are still to be written. A failure is raised here."""
        while self._saving and (len(self._saving) > leaving or self._saving[0].done()):
            self._saving.pop(0).result()

    @contextmanager
    def _writing(self, name: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise UserError(f"Cannot write {self.path / name}: {error.strerror or error}.") from None


def _unused(name: str) -> Path:
    for n in count(1):
        with suppress(FileExistsError):
            RUNS.mkdir(exist_ok=True)
            (RUNS / f"{name}-{n}").mkdir()  # only one of two processes can
            break
        if not RUNS.is_dir():
            raise UserError(f"Cannot write the run under {RUNS}, which is not a folder. Choose an --out-dir.")
    return RUNS / f"{name}-{n}"


def _entries(lines: list[str]) -> Iterator[Metrics]:
    for line in lines:
        with suppress(ValueError):  # a power cut can leave anything after the last whole line
            yield json.loads(line)
