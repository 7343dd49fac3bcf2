"""Every kernel, best first within its work. The last of each work is the reference, which refuses
nothing. A new kernel needs a file of its own and an entry here."""

from collections.abc import Callable
from functools import partial
from types import ModuleType

from float8_scalar.kernels import reference
from float8_scalar.kernels.cpu import adamw as cpu_adamw
from float8_scalar.kernels.cpu import attention as cpu_attention
from float8_scalar.kernels.cpu import casts as cpu_casts
from float8_scalar.kernels.cpu import fused_product, half_product
from float8_scalar.kernels.cuda import adamw as triton_adamw
from float8_scalar.kernels.cuda import attention as triton_attention
from float8_scalar.kernels.cuda import (
    block_casts,
    few_tokens,
    folded_casts,
    grouped_product,
    scaled_grouped_mm,
    scaled_mm,
    tensor_casts,
    tiled_product,
    token_cast,
)
from float8_scalar.kernels.entries import KERNELS, Kernel
from float8_scalar.kernels.generic import (
    adamw_reference,
    attention,
    bfloat16_product,
    dequantized_product,
    per_group,
    staged,
)
from float8_scalar.kernels.restriction import REFERENCE
from float8_scalar.kernels.signatures import OperandSignature, ProductSignature
from float8_scalar.kernels.works import operands, paired

Refusal = Callable[[ProductSignature], str | None]


def _reference(work: str, run: Callable[..., object]) -> Kernel:
    return Kernel(REFERENCE, work, lambda signature: None, run, traceable=True)


def _scaled_mm(kind: str, refusal: Refusal, traceable: bool) -> Kernel:
    run, bind = partial(scaled_mm.run, kind), partial(scaled_mm.bind, kind)
    return Kernel(f"scaled_mm_{kind}", "product", refusal, run, traceable, bind=bind)


def _cpu_product(name: str, instructions: str, refusal: Refusal) -> Kernel:
    bind = partial(fused_product.bind, instructions)
    return Kernel(name, "product", refusal, partial(fused_product.run, bind), bind=bind)


def _half_product(name: str, instructions: str) -> Kernel:
    refusal = partial(half_product.refusal, instructions)
    bind = partial(half_product.bind, instructions)
    return Kernel(name, "product", refusal, partial(fused_product.run, bind), bind=bind, rival=True)


def _few_tokens(name: str, work: str, is_gemv: bool) -> Kernel:
    refusal = few_tokens.gemv_refusal if is_gemv else few_tokens.split_k_refusal
    run, bind = partial(few_tokens.run, is_gemv), partial(few_tokens.bind, is_gemv)
    return Kernel(name, work, refusal, run, bind=bind)


def _operand_cast(name: str, module: ModuleType) -> Kernel:
    def run(signature: OperandSignature, *arguments: object) -> object:
        return module.bind(signature)(*arguments)

    return Kernel(name, "operand cast", module.refusal, run, bind=module.bind)


_staged = partial(staged.run, operands.prepare)

KERNELS[:] = (
    Kernel("triton_amax", "amax", folded_casts.refusal, folded_casts.amax),
    Kernel("cpu_amax", "amax", cpu_casts.refusal, cpu_casts.amax),
    _reference("amax", lambda _, x, grid: reference.amax(x, grid)),
    #
    Kernel("triton_cast", "cast", folded_casts.refusal, folded_casts.quantize),
    Kernel("cpu_cast", "cast", cpu_casts.refusal, cpu_casts.quantize),
    _reference("cast", lambda _, x, cast: reference.quantize(x, cast)),
    #
    _operand_cast("triton_token_cast", token_cast),
    _operand_cast("triton_tensor_cast", tensor_casts),
    _operand_cast("triton_block_cast", block_casts),
    Kernel("staged", "operand cast", staged.refusal, _staged, True, delegates=True),
    _reference("operand cast", staged.run_reference),
    #
    Kernel("triton_dequantize", "dequantize", folded_casts.refusal, folded_casts.dequantize),
    Kernel("cpu_dequantize", "dequantize", cpu_casts.refusal, cpu_casts.dequantize),
    _reference("dequantize", lambda _, scaled, dtype: reference.dequantize(scaled, dtype)),
    #
    _few_tokens("triton_gemv", "product", is_gemv=True),
    _few_tokens("triton_split_k", "product", is_gemv=False),
    _scaled_mm("tensorwise", scaled_mm.tensorwise_refusal, traceable=True),
    _scaled_mm("rowwise", scaled_mm.rowwise_refusal, traceable=True),
    _scaled_mm("rescaled", scaled_mm.rescaled_refusal, traceable=True),
    _scaled_mm("blockwise", scaled_mm.blockwise_refusal, traceable=False),
    _scaled_mm("mx", scaled_mm.mx_refusal, traceable=False),
    Kernel("triton", "product", tiled_product.refusal, tiled_product.run),
    _cpu_product("cpu_fused_avx512", "avx512", fused_product.avx512_refusal),
    _cpu_product("cpu_fused", "avx2", fused_product.refusal),
    _half_product("cpu_bf16", "bf16"),
    _half_product("cpu_amx", "amx"),
    Kernel("bfloat16", "product", bfloat16_product.refusal, bfloat16_product.run, rival=True),
    Kernel(
        "onednn",
        "product",
        bfloat16_product.onednn_refusal,
        bfloat16_product.run_onednn,
        rival=True,
    ),
    Kernel(
        "dequantize",
        "product",
        dequantized_product.refusal,
        dequantized_product.run,
        delegates=True,
    ),
    Kernel(
        "mm",
        "product",
        dequantized_product.high_precision_refusal,
        dequantized_product.run,
        True,
        True,
    ),
    _reference("product", dequantized_product.run_reference),
    #
    _few_tokens("triton_paired_gemv", "paired product", is_gemv=True),
    _few_tokens("triton_paired_split_k", "paired product", is_gemv=False),
    Kernel("in_turn", "paired product", lambda _: None, paired.run_in_turn, True, delegates=True),
    _reference("paired product", paired.run_reference),
    #
    Kernel(
        "scaled_grouped_mm", "grouped product", scaled_grouped_mm.refusal, scaled_grouped_mm.run
    ),
    Kernel("triton_grouped", "grouped product", grouped_product.refusal, grouped_product.run),
    Kernel("per_group", "grouped product", lambda signature: None, per_group.run, delegates=True),
    _reference("grouped product", per_group.run_reference),
    #
    Kernel("triton_attention", "attention", triton_attention.refusal, triton_attention.run),
    Kernel("cpu_attention", "attention", cpu_attention.refusal, cpu_attention.run),
    _reference("attention", attention.run),
    #
    Kernel("triton_adamw", "AdamW", triton_adamw.refusal, triton_adamw.run),
    Kernel("cpu_adamw", "AdamW", cpu_adamw.refusal, cpu_adamw.run),
    _reference("AdamW", adamw_reference.run),
)
