"""The numbers by which the C and Triton kernels know dtypes and rules; see csrc/kernels.h."""

import torch

DTYPE_IDS = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}
FORMAT_IDS = {
    torch.float8_e4m3fn: 0,
    torch.float8_e5m2: 1,
    torch.float8_e4m3fnuz: 2,
    torch.float8_e5m2fnuz: 3,
}
RULE_IDS = {"amax": 0, "pow2": 1, "mx": 2, "fixed": 3, "speculative": 4, "delayed": 5}
RULE_IDS["loose amax"] = 6  # it and "delayed" are for Triton alone
OP_IDS = {None: 0, "gated": 1, "gated_backward": 2}
