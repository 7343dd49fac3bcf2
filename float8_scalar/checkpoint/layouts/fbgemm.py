"""`quant_method: "fbgemm_fp8"`: one `weight_scale` per row."""

from float8_scalar.checkpoint.entries import Entries, Entry
from float8_scalar.checkpoint.layouts import BY_CONFIG, Layout
from float8_scalar.checkpoint.pairs import pair, read_pairs
from float8_scalar.checkpoint.source import Source


def read(source: Source) -> Entries:
    def make(key: str, scale_key: str) -> Entry:
        # Llama 4 stacks its experts, some of them transposed.
        blocks = [(1, None)] if len(source.tensors[key].shape) == 2 else []
        return pair(source, key, scale_key, blocks, activations=True)

    bounds = [key for key in source.tensors if key.endswith(".input_scale_ub")]
    return read_pairs(source, lambda key: [key + "_scale"], make, bounds)


LAYOUT = Layout("fbgemm_fp8", BY_CONFIG, lambda source: source.method == "fbgemm-fp8", read)
