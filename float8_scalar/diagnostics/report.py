"""What `watch` gathered: as plain data, a table or a plot."""

import os
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from float8_scalar.diagnostics.statistics import summarise
from float8_scalar.diagnostics.table import new_figure, printable, table
from float8_scalar.nn.walk.layers import listed

ROLES = ("input", "weight", "gradient")
_NEVER = 2**62


class Report:
    """Gathers on the device. Only reading it waits for the GPU."""

    def __init__(self, layers: Iterable[str]) -> None:
        self._layers = list(layers)
        self._totals: dict[tuple[str, str], tuple[Tensor, Tensor]] = {}
        self._first_bad: dict[tuple[str, str], Tensor] = {}
        self._events = 0

    def _add(self, layer: str, role: str, amax: Tensor, sums: Tensor) -> None:
        before = self._totals.get((layer, role))
        if before is not None:
            amax, sums = torch.maximum(amax, before[0]), sums + before[1]
        self._totals[layer, role] = amax, sums

    def _note(self, layer: str, role: str, x: Tensor) -> None:
        self._events += 1
        when = torch.where(x.isfinite().all(), _NEVER, self._events)
        self._first_bad[layer, role] = torch.minimum(when, self._first_bad.get((layer, role), when))

    @property
    def first_non_finite(self) -> tuple[str, str] | None:
        """The layer, and which of its input, weight, output or gradient, that first held an inf
        or a NaN."""
        when, where = min(
            ((int(t), key) for key, t in self._first_bad.items()), default=(_NEVER, None)
        )
        return None if when == _NEVER else where

    def rows(self) -> list[dict[str, Any]]:
        """One dict per layer and tensor. The worst come first: those that are not finite, then
        those with the largest share of values outside the format's normal range."""
        rows: list[dict[str, Any]] = [
            {"layer": layer, "tensor": role, **summarise(*totals)}
            for (layer, role), totals in self._totals.items()
        ]
        return sorted(
            rows, key=lambda r: (not r["non_finite"], -r["underflow"] - r["saturated"], r["snr_db"])
        )

    def scalars(self) -> dict[str, float]:
        """Flat "layer/tensor/figure" keys, for a logger."""
        return {
            f"{row['layer']}/{row['tensor']}/{name}": value
            for row in self.rows()
            for name, value in row.items()
            if not isinstance(value, str)
        }

    def __str__(self) -> str:
        rows = [
            (
                row["layer"],
                row["tensor"],
                f"{row['amax']:.3g}",
                *(f"{row[name]:.2%}" for name in ("underflow", "saturated", "non_finite")),
                f"{row['snr_db']:.1f}",
            )
            for row in self.rows()
        ]
        if not rows:
            return "\n".join(["No linear layer was measured.", *self._unseen()])
        header = "layer", "tensor", "amax", "underflow", "saturated", "non-finite", "SNR dB"
        text = table(header, rows, numbers_from=2)
        if (first := self.first_non_finite) is not None:
            text = f"First non-finite value: the {first[1]} of {printable(first[0])}\n{text}"
        return "\n".join([text, *self._unseen()])

    def _unseen(self) -> list[str]:
        seen = {layer for layer, _ in self._first_bad}
        names = [printable(name) for name in self._layers if name not in seen]
        if not names:
            return []
        return [
            f"Not seen: {listed(names)}. They did not run inside watch(), or ran in a "
            "thunder trace, which calls no hooks.",
            "Under thunder, call f8.convert, and this library's thunder.jit with no recipe.",
        ]

    __repr__ = __str__

    def plot(self, path: str | os.PathLike[str]) -> None:
        """Draw each figure against the layers, in the order in which they ran."""
        layers = list(dict.fromkeys(layer for layer, _ in self._totals))
        rows = self.rows()
        figure = new_figure(13, min(1.5 + 0.2 * len(layers), 200))
        panels = figure.subplots(1, 4, sharey=True)
        titles = {"amax": "amax", "underflow": "underflow, %", "saturated": "saturated, %"}
        for panel, (name, title) in zip(
            panels, (titles | {"snr_db": "SNR, dB"}).items(), strict=True
        ):
            for role, marker in zip(ROLES, "os^", strict=True):
                own = [row for row in rows if row["tensor"] == role]
                values = [row[name] * (100 if "%" in title else 1) for row in own]
                panel.plot(values, [layers.index(row["layer"]) for row in own], marker, label=role)
            panel.set_xlabel(title)
            panel.grid(alpha=0.3)
        if any(row["amax"] > 0 for row in rows):
            panels[0].set_xscale("log")
        panels[0].set_yticks(range(len(layers)), map(printable, layers), parse_math=False)
        panels[0].invert_yaxis()
        figure.legend(*panels[0].get_legend_handles_labels(), loc="outside upper center", ncols=3)
        figure.savefig(path)
