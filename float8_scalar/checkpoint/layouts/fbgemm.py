"""`quant_method: "fbgemm_fp8"`: one `weight_scale` per row."""

import math

from float8_scalar.checkpoint.entries import Entries, Entry
from float8_scalar.checkpoint.layout import BY_CONFIG, Layout
from float8_scalar.checkpoint.pairs import pair, read_pairs
from float8_scalar.checkpoint.source import Source


def read(source: Source) -> Entries:
    bound = source.quantization.get("activation_scale_ub")
    if bound is not None and not bound > 0:
        raise source.config_fault(
            f"activation_scale_ub is {bound!r}; accepted is a positive number"
        )

    def make(key: str, scale_key: str) -> Entry:
        if len(source.tensors[key].shape) == 2:
            entry = pair(source, key, scale_key, [(1, None)], activations=True)
        else:
            # Llama 4's experts are (experts, in, out), with a scale per output. That of `down_proj`
            # is stored as (experts, out, 1), which for square experts looks like one per input.
            experts, *rest = source.tensors[scale_key].shape or (1,)
            shape = experts, 1, math.prod(rest)
            entry = pair(source, key, scale_key, [(None, 1)], activations=True, scale_as=shape)
        return entry._replace(input_bound=bound and float(bound))

    # Some files repeat the bound for each layer. Its readers take the config's.
    repeats = [key for key in source.tensors if key.endswith(".input_scale_ub")]
    return read_pairs(source, lambda key: [key + "_scale"], make, repeats)


LAYOUT = Layout("fbgemm_fp8", BY_CONFIG, lambda source: source.method == "fbgemm-fp8", read)
