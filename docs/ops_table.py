"""Writes ops.md from the rule table: python docs/ops_table.py"""

from collections import defaultdict
from pathlib import Path

import torch

from float8_scalar.tensor.dispatch import RULES

HEADER = """\
# Ops with a float8 rule

`python docs/ops_table.py` writes this page from the rule table.

Ops that torch builds from these, such as `reshape`, `narrow`, `chunk`, `contiguous`, `matmul` and
`linear`, follow them. Every other op dequantizes, and `f8.strict()` turns that into an error.
[The tensor](tensor.md#when-a-rule-declines) says when a rule declines.

| Result | ATen ops |
| --- | --- |
"""
RESULTS = {
    "view": "A float8 view",
    "float8": "A new float8 tensor, with no new rounding",
    "write": "A write that `strict` allows",
    "plain": "A plain tensor or value",
}


def page():
    names = defaultdict(set)
    for op, rule in RULES.items():
        if op is not None and not op.overloadpacket.__name__.startswith("_"):
            names[rule.result].add(op.overloadpacket.__name__)
    names[RULES[torch.ops.aten._to_copy.default].result].add("to")
    rows = (f"| {text} | `{'`, `'.join(sorted(names[key]))}` |\n" for key, text in RESULTS.items())
    return HEADER + "".join(rows)


if __name__ == "__main__":
    Path(__file__).with_name("ops.md").write_text(page())
