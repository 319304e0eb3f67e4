"""The processes that share a run. Here there is one; mpi.py has the same methods for several."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from typing import TYPE_CHECKING, TypeVar

from nanogpt_gpu.errors import UserError

if TYPE_CHECKING:
    from nanogpt_gpu.tensors import Tensor

T = TypeVar("T")


class Ranks:
    index, count = 0, 1
    index_on_machine = 0

    @property
    def leads(self) -> bool:
        """Whether this is the one that writes and prints."""
        return self.index == 0

    def gather(self, value: T) -> list[T]:
        """Every rank's `value`, in order."""
        return [value]

    def agreed(self, value: T) -> T:
        return self.gather(value)[0]

    def sum(self, tensors: Sequence["Tensor"]) -> None:
        """Replace each tensor by its sum over the ranks."""

    @contextmanager
    def failing_together(self) -> Iterator[None]:
        yield


ALONE = Ranks()


def join_ranks() -> Ranks:
    """All that `mpiexec` started, or else this process alone. Call it before NumPy loads."""
    started = _launcher_says("PMI_SIZE", "OMPI_COMM_WORLD_SIZE")
    if started <= 1:
        return ALONE
    if find_spec("mpi4py") is None:
        if _launcher_says("PMI_RANK", "OMPI_COMM_WORLD_RANK"):
            raise SystemExit(0)  # a launcher would end the first rank on a failure, before it has said why
        raise UserError(
            f"This was started as {started} MPI processes, and sharing a run among them needs the `mpi` extra: "
            '`pip install ".[mpi]"` in the checkout.'
        )
    # Each rank's BLAS would otherwise start a thread on every core, and they would wait for each other.
    neighbours = _launcher_says("MPI_LOCALNRANKS", "OMPI_COMM_WORLD_LOCAL_SIZE") or 1
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, (os.cpu_count() or 1) // neighbours)))

    from nanogpt_gpu.training.mpi import MpiRanks

    return MpiRanks(started)


def _launcher_says(*variables: str) -> int:
    return max(int(os.environ.get(name, 0)) for name in variables)
