"""Data-parallel training. Every rank holds the whole model, and the gradients are summed through the host."""

import os
import sys
import time
import traceback
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from mpi4py import MPI

from nanogpt_gpu.errors import UserError
from nanogpt_gpu.tensors import Tensor
from nanogpt_gpu.training.ranks import Ranks, T

LEADERS_TURN = 3.0  # seconds in which the first rank can report a failure that all of them share
PIECE_ROWS = 512  # of a flat buffer, so 2 MiB: staging buffers of that size are used again, and stay in the cache
PIECES_AHEAD = 16  # on their way from the GPU while one is summed
FORWARDING = 0.3  # seconds for the launcher to pass that report on, since an abort drops what it still holds


class MpiRanks(Ranks):
    def __init__(self, started: int) -> None:
        self.world = MPI.COMM_WORLD
        self.index, self.count = self.world.Get_rank(), self.world.Get_size()
        if self.count != started:
            raise UserError(
                f"mpiexec started {started} processes, but mpi4py sees {self.count}: it has loaded another MPI "
                "library. Use the mpiexec of that library, such as the one that `pip install mpich` gives."
            )
        self.index_on_machine = self.world.Split_type(MPI.COMM_TYPE_SHARED).Get_rank()

    def gather(self, value: T) -> list[T]:
        return list(self.world.allgather(value))

    def sum(self, tensors: Sequence[Tensor]) -> None:
        # An overflow on any rank makes the sum infinite, so all of them skip the same steps.
        pieces = [piece for x in tensors for piece in _pieces(x)]
        reads = deque(piece.numpy_later() for piece in pieces[:PIECES_AHEAD])
        for following, piece in enumerate(pieces, PIECES_AHEAD):
            values = reads.popleft()()
            reads.extend(x.numpy_later() for x in pieces[following : following + 1])
            self.world.Allreduce(MPI.IN_PLACE, values)
            piece.assign(values)

    @contextmanager
    def failing_together(self) -> Iterator[None]:
        """A rank that only raised would leave the others waiting for it for ever."""
        try:
            yield
        except BaseException as error:
            if not self.leads:
                time.sleep(LEADERS_TURN)
            where = "" if self.leads else f" on rank {self.index}"
            report = f"error{where}: {error}" if isinstance(error, UserError | OSError) else traceback.format_exc()
            print("Stopped." if isinstance(error, KeyboardInterrupt) else report, file=sys.stderr, flush=True)
            time.sleep(FORWARDING)
            self.world.Abort(1)
            os._exit(1)  # an abort may return while the launcher is still acting on it


def _pieces(x: Tensor) -> list[Tensor]:
    return [
        x.view((min(PIECE_ROWS, x.rows - first), x.width), first * x.width) for first in range(0, x.rows, PIECE_ROWS)
    ]
