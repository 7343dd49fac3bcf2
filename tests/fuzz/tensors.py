"""Checks generated programs: eager against plain tensors, and compiled against eager.

    python -m tests.fuzz.tensors --programs 5000 --backend aot_eager --seed 0

Program `n` depends on `n` alone, so `--seed n --programs 1` repeats a failure.
"""

import argparse
import collections
import dataclasses
import itertools
import logging
import re
import sys
import warnings

import torch

import float8_scalar as f8
from tests.fuzz.tensor_programs import BREAK, CONTEXTS, generate, namespace, stand_in
from tests.support import assert_same, value, varied

# The refusals that docs/tensor.md lists. An error is no result, so it cannot disagree with one.
REFUSALS = ["without its base", "also takes an alias", "flushed towards zero", "two graph outputs"]
STALE = "modified by an inplace operation"


def storage_of(x):
    """All the memory that `x` is a view of, with no effect on autograd when it is written."""
    length = x.untyped_storage().nbytes() // x.element_size()
    return x.data.as_strided([length], [1], 0)


def assert_near(actual, expected, rtol, floor):
    """`floor` is a tolerance relative to the largest value."""
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    atol = floor * expected.detach().abs().max().item()
    torch.testing.assert_close(value(actual), value(expected), rtol=rtol, atol=atol)


def precision(program):
    return 0.02 if program.dtype == torch.bfloat16 else 1e-5


def gradients(results, leaves):
    """Two passes, so that the second adds to the gradients of the first."""
    results = [y for y in results if y.requires_grad]
    if results:
        total = sum((y * varied(*y.shape, dtype=y.dtype)).sum() + y.sum() for y in results)
        total.backward()
        (leaves[1] * f8.quantize(torch.ones_like(leaves[1]))).sum().backward()
    assert all(leaf.grad is None or type(leaf.grad) is torch.Tensor for leaf in leaves)
    return [torch.zeros_like(leaf) if leaf.grad is None else leaf.grad for leaf in leaves]


def follow(t, twin, program, rounds):
    """Hold `t` to its plain twin, which then takes over its rounding."""
    stored, wanted = value(storage_of(t)), storage_of(twin)
    rtol, floor = precision(program), precision(program)
    if rounds and isinstance(t, f8.Float8Tensor):
        info = torch.finfo(t.qdata.dtype)
        rtol += (
            1 / 4 if rounds == "mx" else 1 / 16 if "e4m3" in str(info.dtype) else 1 / 8
        )  # MX saturates
        floor += 2 * info.tiny / info.max
    assert_near(stored, wanted, rtol, floor)
    wanted.copy_(stored)


def _cast_in(line):
    return "mx" if "'mx'" in line else "cast" if "quantize(" in line else None


def check_eager(program):
    """Line by line beside plain tensors. Returns whether a backward pass is possible."""
    (ours, our_leaves), (plain, plain_leaves) = program.inputs(), program.inputs(stand_in)
    follow(ours["t"], plain["t"], program, _cast_in(f"quantize{program.cast}"))
    last = [f"r{i} = {result}" for i, result in enumerate(program.returned)]
    for line in (line for line in program.lines + last if line != BREAK):
        known = set(ours)
        exec(line, namespace(), ours), exec(line, namespace(stand_in), plain)
        for name in set(ours) - known:
            t, twin = ours[name], plain[name]
            if t.stride() != twin.stride() and not twin._is_view():
                plain[name] = twin.new_empty_strided(t.shape, t.stride()).copy_(twin)
            follow(t, plain[name], program, _cast_in(line))
        for name in known & set(re.findall(r"\w+", line)) if set(ours) == known else ():
            follow(ours[name], plain[name], program, "write")
        for name in ours:
            assert_same(ours[name], plain[name])
    names = [line.split()[0] for line in last]
    try:
        expected = gradients([plain[name] for name in names], plain_leaves)
    except RuntimeError as error:
        assert STALE in str(error)
        try:
            gradients([ours[name] for name in names], our_leaves)
        except RuntimeError as our_error:
            assert STALE in str(our_error)
            return False
        raise AssertionError("autograd missed a write") from error
    for pair in zip(gradients([ours[name] for name in names], our_leaves), expected, strict=True):
        assert_near(*pair, 0, 4 * precision(program))
    return True


def observe(program, function, quantize, grow, backward):
    """All that a caller can see: results, arguments, gradients, and what a later write reaches."""
    inputs, leaves = program.inputs(quantize, grow)
    results = function(**inputs)
    tensors = [*results, *inputs.values()]
    seen = [(type(x), value(x.detach()).clone()) for x in tensors]
    seen += [(torch.Tensor, grad) for grad in gradients(results, leaves)] if backward else []
    if program.passed == "{}":
        inputs["t"].detach()[1].fill_(50.0)
        seen += [(type(x), value(x.detach()).clone()) for x in tensors]
    for name, result in zip(program.returned, results, strict=True):
        if name in program.owners:
            result.detach().mul_(2).add_(1)
            seen += [(type(x), value(x.detach()).clone()) for x in tensors]
    return seen


def differences(program, backend, backward, quantize):
    """Where the compiled program departs from eager: each observation, or its error."""
    compile_ = torch.compile if program.stock else f8.compile
    breaks = any(line == BREAK or "out=" in line for line in program.lines)
    options = {"dynamic": program.dynamic, "fullgraph": not breaks}
    eager, found = program.function(quantize), {}
    compiled = compile_(program.function(quantize), backend=backend, **options)
    for grow in (0, 2)[: 1 + program.dynamic]:
        expected = observe(program, eager, quantize, grow, backward)
        try:
            actual = observe(program, compiled, quantize, grow, backward)
        except Exception as error:
            cause = getattr(error, "inner_exception", error)
            return found | {(type(cause), re.match(r"\D{0,60}", str(cause))[0]): error}
        for i, ((kind, a), (wanted, e)) in enumerate(zip(actual, expected, strict=True)):
            assert kind is wanted
            try:
                assert_near(a, e, precision(program), precision(program))
            except AssertionError as error:
                found[grow, i] = error
    return found


def is_stale(error):
    """With symbolic sizes, torch fails to print a subclass's shape in that message."""
    return STALE in str(error) or "operator aten::size does not exist" in str(error)


def is_refusal(error):
    return not isinstance(error, AssertionError) and any(text in str(error) for text in REFUSALS)


def check(program, backend):
    """The outcome: "agree", "refused", or "as torch".

    The last means that torch's own graph, with no float8 tensor, departs from eager in each of the
    same observations, or raises the same error. Any other difference raises.
    """
    with CONTEXTS[program.context](), warnings.catch_warnings(action="ignore"):
        try:
            backward = check_eager(program)
            ours = {} if backend == "none" else differences(program, backend, backward, f8.quantize)
            wrong = {key: error for key, error in ours.items() if not is_refusal(error)}
            # A compiler finds at once what eager finds in backward, or escapes by saving a copy.
            if not backward or program.context in ("copies", "save_on_cpu"):
                wrong = {key: error for key, error in wrong.items() if not is_stale(error)}
            if not wrong:
                return "refused" if ours else "agree"
            stock = dataclasses.replace(program, stock=True)
            for key in wrong.keys() - differences(stock, backend, backward, stand_in).keys():
                raise wrong[key]
            return "as torch"
        except Exception as error:
            if is_refusal(error):
                return "refused"
            error.add_note(str(program))
            raise


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--programs", type=int, default=5000, help="how many must agree")
    parser.add_argument("--backend", default="aot_eager", help='"none" checks eager alone')
    parser.add_argument("--seed", type=int, default=0, help="the number of the first program")
    args, outcomes = parser.parse_args(), collections.Counter()
    torch.set_num_threads(1)
    torch._dynamo.config.run_gc_after_compile = False
    logging.disable(logging.ERROR)
    for seed in itertools.count(args.seed):
        program = generate(seed, low_precision=args.backend != "inductor")
        try:
            outcomes[check(program, args.backend)] += 1
        except Exception as error:
            outcomes["FAIL"] += 1
            print(f"{program}# {type(error).__name__}: {str(error)[:400]}\n", flush=True)
        done = outcomes["agree"] + outcomes["FAIL"] >= args.programs
        if done or outcomes.total() % 50 == 0:
            torch.compiler.reset()
            print(f"programs {args.seed} to {seed}: {dict(outcomes)}", flush=True)
        if done:
            return bool(outcomes["FAIL"])


if __name__ == "__main__":
    sys.exit(main())
