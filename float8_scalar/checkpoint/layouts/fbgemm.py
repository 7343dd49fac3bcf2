"""`quant_method: "fbgemm_fp8"`: one `weight_scale` per row."""

import math

from float8_scalar.checkpoint.entries import Entries, Entry
from float8_scalar.checkpoint.layouts import BY_CONFIG, Layout
from float8_scalar.checkpoint.pairs import pair, read_pairs
from float8_scalar.checkpoint.source import Source


def read(source: Source) -> Entries:
    def make(key: str, scale_key: str) -> Entry:
        if len(source.tensors[key].shape) == 2:
            return pair(source, key, scale_key, [(1, None)], activations=True)
        # Llama 4's experts are (experts, in, out), with a scale per output. That of `down_proj`
        # is stored as (experts, out, 1), which for square experts looks like one per input.
        experts, *rest = source.tensors[scale_key].shape or (1,)
        return pair(source, key, scale_key, [(None, 1)], scale_as=(experts, 1, math.prod(rest)))

    # The cap on a token's scale is not applied: large inputs keep their values, unclipped.
    bounds = [key for key in source.tensors if key.endswith(".input_scale_ub")]
    return read_pairs(source, lambda key: [key + "_scale"], make, bounds)


LAYOUT = Layout("fbgemm_fp8", BY_CONFIG, lambda source: source.method == "fbgemm-fp8", read)
