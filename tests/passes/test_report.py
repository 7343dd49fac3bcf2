import math

import pytest
import torch
import torch.nn.functional as F

from float8_scalar import passes
from tests.passes.programs import CASES, make_input
from tests.passes.support import check


def test_a_clean_function_has_no_findings():
    report = passes.explain(CASES["math_log"], make_input(), 0.3)
    assert (report.findings, report.dynamic) == ((), ("s",))
    assert str(report).startswith("No float causes a recompile")


def special_function(x, s):
    return x * math.frexp(s)[0]


@pytest.mark.parametrize(
    ("function", "op", "line", "remedy"),
    [
        (CASES["interpolate_scale"], "interpolate", "scale_factor=1 + s", "size="),
        (CASES["shape_from_float"], "getitem", "int(s * 7)", "mask"),
        (CASES["branch_on_float"], "Python code", "s > 0.5", "torch.where"),
        (special_function, "frexp", "math.frexp(s)", "torch.tensor"),
    ],
)
def test_a_finding_names_the_float_the_op_the_line_and_a_remedy(function, op, line, remedy):
    (finding,) = passes.explain(function, make_input(), s=0.3).findings
    assert (finding.name, finding.op) == ("s", op)
    assert line in finding.source
    assert f"{function.__code__.co_filename.rpartition('/')[2]}:" in finding.source
    assert remedy in finding.remedy


def test_the_suggested_spellings_need_one_graph():
    def function(x, s):
        y = torch.where(torch.tensor(s) > 0.5, x * s, x + s)
        return y * torch.erf(torch.tensor(s, dtype=torch.float64))

    assert len(check(function)) == 1


def test_attributes_of_a_compiled_module_are_named():
    model = torch.nn.Sequential(torch.nn.Upsample(scale_factor=2.0), torch.nn.LayerNorm(16))
    report = passes.explain(passes.compile(model), make_input()[None])
    assert [finding.name for finding in report.findings] == ["self.0.scale_factor"]
    assert report.dynamic == ("self.1.eps",)


def test_each_float_has_its_route():
    def function(x, gain, tau, q, zoom):
        y = F.gumbel_softmax(x * math.erf(gain), tau=tau)
        return y.dist(x, q), F.interpolate(y[None], scale_factor=zoom)

    report = passes.explain(function, make_input(), 0.5, 0.7, 0.3, 1.5)
    assert [(each.name, each.op, each.route) for each in report.routes] == [
        ("gain", "mul", "rule"),
        ("tau", "gumbel_softmax", "decomposition"),
        ("q", "dist", "opaque"),
        ("zoom", "interpolate", "specialised"),
    ]
    assert "y.dist(x, q)" in report.routes[2].source
    assert "q in dist: opaque" in str(report)
    assert report.dynamic == ("gain", "tau", "q")


def test_a_branch_is_reported_as_it_was_written():
    report = passes.explain(lambda x, s: x + 1 if s % 1 == 0 else x * 2, make_input(), 2.0)
    assert report.findings[0].reason == "the graph holds only while (s % 1) == 0"


def test_explaining_uses_up_no_recompiles():
    for _ in range(10):
        assert passes.explain(CASES["mul"], make_input(), 0.3).dynamic == ("s",)
    assert len(check(CASES["mul"])) == 1


def test_floats_are_not_blamed_for_a_frame_that_dynamo_skips():
    def loop(x, s):
        for _ in range(2):
            (x * s).sum().backward()

    assert passes.explain(loop, make_input().requires_grad_(), 0.3).findings == ()


def test_a_float_that_became_a_constant_is_not_called_free():
    report = passes.explain(lambda x, s: x * s + len(format(s, ".3")), make_input(), 1.5)
    assert report.findings
    assert report.dynamic == ()


def test_a_float_held_over_a_graph_break_has_a_readable_name():
    report = passes.explain(lambda x: x * x.norm().item(), make_input())
    assert report.dynamic == ("<value 1 held over a graph break>",)


@pytest.mark.parametrize("graph_break", [False, True])
def test_a_function_past_its_recompile_limit_is_still_examined(graph_break):
    def function(x, p):
        if graph_break:
            torch._dynamo.graph_break()
        return x + torch.arange(0, p).sum()

    compiled = passes.compile(function, backend="eager")
    for step in range(12):
        compiled(make_input(), 1.1 + step / 10)
    assert {each.name for each in passes.explain(compiled, make_input(), 1.5).findings} == {"p"}


def test_a_call_that_was_not_traced_is_not_called_clean():
    with torch.compiler.set_stance("force_eager"):
        report = passes.explain(lambda x, p: x.norm(p), make_input(), 1.5)
    assert report.graphs == 0 and "no graph" in str(report)


def test_the_defaults_of_functions_are_not_blamed():
    def norm(x, p=2.5):
        return x.norm(p)

    report = passes.explain(lambda x, s: norm(x) * s, make_input(), 0.5)
    assert (report.findings, report.dynamic) == ((), ("s",))
