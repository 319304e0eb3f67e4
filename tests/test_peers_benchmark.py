"""benchmarks/everything.py leaves nothing out, and its peers do the job that we do."""

import numpy as np
import pytest

import nanogpt_gpu as ng
from nanogpt_gpu import cli, ops

pytestmark = pytest.mark.peers
NOT_OPS = {"Affine", "Dropout", "LowRank", "Normed", "RopeCache", "manual_seed"}  # arguments of ops


def test_every_public_op_is_timed():
    from survey.op_table import table

    assert set(ops.__all__) - NOT_OPS <= {op.name.split()[0] for op in table(32, 32)}


def test_every_command_is_timed():
    from survey.entry_table import FIXED, SCALED

    assert set(cli.COMMANDS) <= {name.split()[0] for name in (*SCALED, *FIXED)}


def test_each_peer_gives_our_result():
    import torch
    from survey.op_table import table

    ng.set_device("cpu")
    rng = np.random.default_rng(0)
    # These draw at random, round to bf16, or lay a weight out another way.
    unlike = {"dropout", "drop_sequences", "sample", "rope", "rope_qk", "pack16", "assign", "linear"}
    for op in table(32, 32):
        if op.moves or op.name.split()[0] in unlike:
            continue
        arrays = [ng.tensor(spec.draw(rng)).numpy() for spec in op.inputs]
        theirs = (op.peer or op.ours)(
            *[torch.tensor(a, dtype=torch.int64 if a.dtype.kind == "i" else None) for a in arrays]
        )
        ours = op.ours(*map(ng.tensor, arrays))
        if isinstance(ours, tuple):
            ours, theirs = ours[-1], theirs[-1]
        np.testing.assert_allclose(ours.numpy(), theirs.numpy(), rtol=1e-4, atol=1e-4, err_msg=op.name)


def test_the_command_writes_its_sorted_table(tmp_path, capsys):
    import everything

    options = everything.Options(device="cpu", sizes=("tiny",), names=("gelu", "decode"), out=tmp_path / "table.md")
    assert everything.main(options) == 0
    small = options.out.read_text().partition("## Small inputs")[2]
    gaps = [float(line.split("|")[1]) for line in small.splitlines() if "gelu" in line or "decode" in line]
    assert len(gaps) == 6 and gaps == sorted(gaps, reverse=True)
    assert small.strip() in capsys.readouterr().out
