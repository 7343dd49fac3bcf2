import pytest
import torch
from torch._inductor import metrics

from float8_scalar import passes
from tests.passes.programs import OPTIMISERS, make_input
from tests.passes.support import Graphs, syncs

# LBFGS needs a closure and branches on data; SparseAdam is not dense.
NAMES = "ASGD Adadelta Adafactor Adagrad Adam AdamW Adamax Muon NAdam RAdam RMSprop Rprop SGD"
CONFIGS = [
    (name, foreach)
    for name in NAMES.split()
    for foreach in ((None,) if name == "Muon" else (False, True))
]


def scheduled(name, **options):
    parameter = torch.nn.Parameter(make_input())
    parameter.grad = make_input().cos()
    optimizer = getattr(torch.optim, name)([parameter], lr=0.1, **options)
    return parameter, optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.83)


def train(make, compiler, steps=5):
    parameter, optimizer, scheduler = make()
    step = compiler(optimizer.step)
    for _ in range(steps):
        step()
        scheduler.step()
    return parameter


@pytest.mark.parametrize(("name", "foreach"), CONFIGS)
def test_every_dense_optimizer_needs_two_graphs(name, foreach):
    options = {} if foreach is None else {"foreach": foreach}
    if name != "Rprop":
        options["weight_decay"] = 0.1
    if name == "Adafactor":
        options["eps"] = (1e-7, 1e-3)  # stock torch 2.11 cannot compile the default with foreach
    graphs = Graphs()
    # Adafactor calls `.item()`, where Dynamo breaks the graph unless told to capture it.
    with torch._dynamo.config.patch(capture_scalar_outputs=name == "Adafactor"):
        result = train(
            lambda: scheduled(name, **options), lambda f: passes.compile(f, backend=graphs)
        )
    # Muon iterates in bfloat16, where any compiled graph on torch 2.11 rounds unlike eager.
    oracle = torch.compile(backend="aot_eager") if name == "Muon" else lambda f: f
    torch.testing.assert_close(result, train(lambda: scheduled(name, **options), oracle))
    assert 1 <= len(graphs) <= 2


@pytest.mark.parametrize("name", OPTIMISERS)
def test_a_step_inside_a_lambda(name):
    graphs = Graphs()

    def make():
        return OPTIMISERS[name](make_input())

    result = train(make, lambda step: passes.compile(lambda: step(), backend=graphs))
    torch.testing.assert_close(result, train(make, lambda step: step))
    assert len(graphs) == 2
    assert not syncs(graphs.targets())


def test_one_cycle_changes_the_momentum_too():
    def make():
        parameter, optimizer, _ = scheduled("AdamW", foreach=True)
        return parameter, optimizer, torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, 20)

    graphs = Graphs()
    result = train(make, lambda step: passes.compile(step, backend=graphs), steps=10)
    torch.testing.assert_close(result, train(make, lambda step: step, steps=10))
    assert len(graphs) == 2


@torch._inductor.config.patch(fx_graph_cache=False)
def test_a_schedule_costs_adadelta_at_most_one_kernel():
    _, optimizer, scheduler = scheduled("Adadelta", maximize=True, weight_decay=0.1, foreach=True)
    step, kernels = passes.compile(optimizer.step), []
    for _ in range(3):
        metrics.reset()
        step()
        scheduler.step()
        kernels.append(metrics.generated_kernel_count)
    constant, changing, later = kernels
    assert 0 < changing <= constant + 1
    assert later == 0
