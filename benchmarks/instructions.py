"""Machine instructions of the Triton kernels, beside what a card can issue. It needs no card.

python -m benchmarks.instructions [--sm 100]
"""

import argparse

import torch

from benchmarks.timing import row, table
from tests.kernels.cuda_build import machine_code
from tests.kernels.cuda_build.check_compile import ROW, STRIP, TILE


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sm", type=int, choices=machine_code.CARDS, default=90)
    sm = parser.parse_args().sm
    table("For each element", "work", "pass", "instructions", "budget", "share")
    works = {
        f"{recipe}, {matrix}": machine_code.cast_loads(sm, recipe, matrix == "gradient")
        for recipe in machine_code.RECIPES
        for matrix in ("input", "gradient")
    }
    works["AdamW"] = [
        machine_code.adamw_load(sm, each)
        for each in (torch.bfloat16, torch.float32, torch.float8_e4m3fn)
    ]
    for work, loads in works.items():
        for name, count, budget, _ in loads:
            row(work, name, count, budget, f"{count / budget:.2f}")
    table(
        "One turn of a product's loop", "kernel", "blocks", "others per MMA", "TMA", "scalar loads"
    )
    for name in ("triton", "triton_grouped"):
        for pair in ((ROW, ROW), (STRIP, TILE), (STRIP, STRIP), ((1, 32),) * 2):
            *_, loop = machine_code.product_loops(sm, name, *pair)
            row(name, pair, loop.others / loop.mmas, loop.tma, loop.scalar_loads)


if __name__ == "__main__":
    main()
