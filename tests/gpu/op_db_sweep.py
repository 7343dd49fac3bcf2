"""A few samples of each operator on a device, against the dequantized tensor.

Importing the database freezes `torch.backends` flags, so this is a script of its own.
"""

import itertools
import json
import sys
from pathlib import Path

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_map

import float8_scalar as f8
from tests.ops.op_db_sweep import WRITE_TO_INPUT, is_data, seeded
from tests.support import value

# Their values are undefined, or they build a kernel for each call.
LEFT_OUT = ("empty", "new_empty", "resize", "as_strided", "jiterator", "special", "fft", "linalg")


def check(op, device):
    samples = itertools.islice(op.sample_inputs(device, torch.float32), 3)
    for sample, block in itertools.product(samples, (None, (1, None))):
        if is_data(sample.input) and sample.input.ndim >= 2:
            t = f8.quantize(sample.input.contiguous(), block=block)
            try:
                expected = seeded(op, (t.dequantize(), *sample.args), sample.kwargs)
            except Exception:
                continue  # torch refuses the dequantized input too
            actual = tree_map(value, seeded(op, (t, *sample.args), sample.kwargs))
            torch.testing.assert_close(actual, expected, rtol=2e-3, atol=2e-3, equal_nan=True)


if __name__ == "__main__":
    device, every, result = sys.argv[1:]
    ops = [op for op in op_db if torch.float32 in op.supported_dtypes(torch.device(device).type)]
    ops = [op for op in ops if not op.name.startswith(LEFT_OUT) and "embedding" not in op.name]
    ops, faults = [op for op in ops if op.full_name not in WRITE_TO_INPUT][:: int(every)], {}
    for op in ops:
        try:
            check(op, device)
        except Exception as error:
            faults[op.full_name] = " ".join(str(error).split())[:200]
    Path(result).write_text(json.dumps([len(ops) - len(faults), faults]))
