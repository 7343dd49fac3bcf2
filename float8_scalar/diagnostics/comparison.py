"""What `compare` found: as numbers, a table, a plot or a filter."""

import os
from dataclasses import dataclass

from float8_scalar.diagnostics.table import new_figure, printable, table
from float8_scalar.nn.walk.layers import Filter

_SHOWN, _DRAWN = 10, 40


@dataclass(frozen=True, repr=False)
class Comparison:
    """`compare` explains the fields."""

    kl: float | None
    top1: float | None
    error: float
    layers: dict[str, float]

    def filter(self, budget: float) -> Filter:
        """For `quantize_` on the original: it chooses the layers that were float8, but for the
        worst, so that `kl`, or without logits `error`, should come within `budget`."""
        if not budget >= 0:
            raise ValueError(f"budget is {budget!r}; accepted is a number from 0 up")
        if not self.layers:
            raise ValueError("no layer was measured; compare a float8 model, with layers=True")
        # Divergences add up, and so do the squares of errors.
        whole, left = (self.error**2, budget**2) if self.kl is None else (self.kl, budget)
        kept = set()
        for name, share in reversed(self.layers.items()):
            if (left := left - share * whole) >= -1e-9 * whole:
                kept.add(name)
        # A filter is asked about torch's attention by the name of its `out_proj`.
        return lambda module, name: name in kept or name.removesuffix(".out_proj") in kept

    def __repr__(self) -> str:
        figures = [("relative error", f"{self.error:.2%}")]
        if self.kl is not None:
            figures[:0] = (
                ("KL divergence", f"{self.kl:.4g}"),
                ("same top token", f"{self.top1:.2%}"),
            )
        rows = [(name, f"{share:.1%}") for name, share in [*self.layers.items()][:_SHOWN]]
        worst = [table(("worst layers", "share"), rows, 1)] if rows else []
        return "\n\n".join([table(figures[0], figures[1:], 1), *worst])

    def plot(self, path: str | os.PathLike[str]) -> None:
        """Draw the shares of the layers that cost most."""
        worst = [*self.layers.items()][:_DRAWN]
        figure = new_figure(9, 1.5 + 0.22 * len(worst))
        panel = figure.subplots()
        panel.barh(range(len(worst)), [100 * share for _, share in worst])
        panel.set_yticks(range(len(worst)), [printable(n) for n, _ in worst], parse_math=False)
        whole = f"an error of {self.error:.2%}" if self.kl is None else f"a KL of {self.kl:.4g}"
        panel.set_xlabel(f"share of {whole}, %")
        panel.invert_yaxis()
        figure.savefig(path)
