"""Runs PyTorch's operator database on float8 inputs, and prints the outcome as JSON.

Importing the database freezes `torch.backends` flags, so this is a script of its own.
"""

import itertools
import json
import sys
import warnings

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves, tree_map

import float8_scalar as f8
from tests.support import quantized, value

GRANULARITIES = ["tensorwise", "rowwise", "ragged", "mx"]
SAMPLES = 12
# The database lists these in-place ops under their plain names.
WRITE_TO_INPUT = {"cauchy", "exponential", "geometric", "log_normal", "normal.in_place", "uniform"}


def is_data(x):
    return isinstance(x, torch.Tensor) and x.dtype == torch.float32 and x.layout == torch.strided


def seeded(function, args, kwargs):
    torch.manual_seed(0)
    return function(*args, **kwargs)


def compare(actual, expected):
    actual, expected = tree_leaves(actual), tree_leaves(expected)
    assert len(actual) == len(expected)
    for a, e in zip(actual, expected, strict=True):
        if isinstance(e, (torch.Tensor, float)):
            torch.testing.assert_close(value(a), e, rtol=1e-5, atol=1e-5, equal_nan=True)
        else:
            assert a == e


def compare_written(actual, expected):
    """One e4m3 rounding; MX and power-of-two scales do not saturate on a write."""
    finite = expected.isfinite()
    assert torch.equal(actual.dequantize().isfinite(), finite)
    floor = expected[finite].abs().max().item() * 2**-16 if finite.any() else 0
    torch.testing.assert_close(
        value(actual)[finite], expected[finite], rtol=0.063, atol=floor + 1e-6
    )


def checks(op, sample, granularity):
    """Pairs of (the call on plain tensors, the check of the float8 call against its result)."""

    def inputs():
        given = ((sample.input, *sample.args), sample.kwargs)
        cast = tree_map(lambda x: quantized(x, granularity) if is_data(x) else x, given)
        return cast, tree_map(value, cast)

    def out_of_place():
        cast, plain = inputs()
        expected = yield lambda: seeded(op.op, *plain)
        actual = seeded(op.op, *cast)
        if "empty" in op.name:  # the values are undefined
            actual, expected = actual.shape, expected.shape
        (compare_written if op.full_name in WRITE_TO_INPUT else compare)(actual, expected)

    def in_place():
        cast, plain = inputs()
        yield lambda: seeded(op.inplace_variant, *plain)
        assert seeded(op.inplace_variant, *cast) is cast[0][0]
        compare_written(cast[0][0], plain[0][0])

    def out():
        cast, plain = inputs()

        def reference():
            result = tree_map(torch.ones_like, seeded(op.op, *plain))
            seeded(op.op, plain[0], {**plain[1], "out": result})
            return result

        expected = yield reference
        if not isinstance(expected, torch.Tensor):
            expected = tuple(expected)
        ones = tree_map(torch.ones_like, expected)
        target = tree_map(lambda x: quantized(x, granularity) if is_data(x) else x, ones)
        seeded(op.op, cast[0], {**cast[1], "out": target})
        for a, e in zip(tree_leaves(target), tree_leaves(expected), strict=True):
            (compare_written if isinstance(a, f8.Float8Tensor) else compare)(a, e)

    def gradient():
        cast, plain = inputs()

        def run(args, kwargs):
            args[0].requires_grad_()
            results = [y for y in tree_leaves(seeded(op.op, args, kwargs)) if is_data(y)]
            results = [y for y in results if y.requires_grad]
            seeds = [torch.linspace(1, 2, y.numel()).view(y.shape) for y in results]
            return torch.autograd.grad(results, args[0], seeds)

        expected = yield lambda: run(*plain)
        actual = run(*cast)
        assert type(actual[0]) is torch.Tensor
        compare(actual, expected)

    def renormalised():
        cast, plain = inputs()
        yield lambda: seeded(op.op, *plain)
        seeded(op.op, *cast)
        compare_written(cast[0][0], plain[0][0])

    if "embedding" in op.name and sample.kwargs.get("max_norm") is not None:
        yield renormalised  # max_norm writes to the table, and the lookup reads that back
        return
    yield out_of_place
    if op.inplace_variant is not None and is_data(sample.input):
        yield in_place
    if op.supports_out and "empty" not in op.name:
        yield out
    if op.supports_autograd and is_data(sample.input):
        yield gradient


def is_refused_rightly(error, expected):
    """e4m3 has no infinity, so a write of one must raise."""
    results = [y for y in tree_leaves(expected) if is_data(y)]
    return "an infinity into NaN" in str(error) and any(y.isinf().any() for y in results)


def sweep(op):
    """The number of checks that passed, and the first wrong value or error."""
    passed, failures = 0, {}
    torch.manual_seed(0)
    samples = list(itertools.islice(op.sample_inputs("cpu", torch.float32), 200))
    samples = samples[:: -(-len(samples) // SAMPLES) or 1]
    for i, sample in enumerate(samples):
        # Every op meets every granularity, and its samples take turns.
        for granularity in GRANULARITIES[i % 4 :: min(len(samples), 4)]:
            for check in checks(op, sample, granularity):
                steps = check()
                try:
                    expected = next(steps)()
                except Exception:
                    continue  # torch refuses the dequantized input too; it may have become singular
                try:
                    steps.send(expected)
                except StopIteration:
                    passed += 1
                except Exception as error:
                    if is_refused_rightly(error, expected):
                        passed += 1
                        continue
                    kind = "wrong" if isinstance(error, AssertionError) else "error"
                    failures.setdefault(kind, f"{check.__name__}, {granularity}: {error!r}"[:300])
    return {"passed": passed, **failures}


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    ops = [op for op in op_db if torch.float32 in op.supported_dtypes("cpu")]
    names = sys.argv[2:]
    results = {op.full_name: sweep(op) for op in ops if not names or op.full_name in names}
    with open(sys.argv[1], "w") as file:
        json.dump(results, file)
