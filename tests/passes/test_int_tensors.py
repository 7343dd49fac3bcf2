"""Branching and indexing by a 0-dim integer tensor."""

import contextlib

import pytest
import torch

from float8_scalar import passes
from tests.passes.support import Graphs, with_gradient
from tests.support import assert_close, assert_same, varied


@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode])
def test_a_diffusers_scheduler_takes_a_graph_for_each_branch(mode):
    from diffusers import DDIMScheduler

    def program(x, t):
        return scheduler.step(x.sin(), t, x).prev_sample

    scheduler, graphs = DDIMScheduler(), Graphs()
    compiled = passes.compile(program, backend=graphs, fullgraph=True)
    with mode():
        scheduler.set_timesteps(8)
        for t in scheduler.timesteps:
            assert_close(compiled(varied(2, 4), t), program(varied(2, 4), t))
    assert len(graphs) == 2


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_values_gradients_and_an_index_out_of_range(backend):
    def program(table, t):
        return (table[t] * 2).sum() + table[:, (t - 3) // 2] if t % 2 else table[-t] * table[t]

    table, compiled = varied(6, 6).requires_grad_(), passes.compile(program, backend=backend)
    for t in torch.tensor([1, 2, 5, -3, 0, -4]):
        assert_close(with_gradient(compiled, table, t), with_gradient(program, table, t))
    with pytest.raises((IndexError, RuntimeError), match="out of"):
        compiled(table, torch.tensor(7))


def writes_the_row(table, t):
    table[t].add_(1)
    return table * 1


def writes_the_table(table, t):
    row = table[t]
    table.mul_(2)
    return row * 1


def writes_the_index(table, t):
    t.sub_(1)
    return table[t] * 1 if t > 0 else table[0] * -1


@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode])
@pytest.mark.parametrize(
    "program", [writes_the_row, writes_the_table, writes_the_index, lambda table, t: table[t]]
)
def test_a_row_is_still_a_view(program, mode):
    def outcome(run, t):
        table = varied(4, 3)
        return run(table, torch.tensor(t)).add_(1), table

    compiled = passes.compile(program, backend="aot_eager")
    with mode():
        for t in (1, 2, 3):
            assert_same(outcome(compiled, t), outcome(program, t))
