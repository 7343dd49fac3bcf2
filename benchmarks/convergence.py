"""Held-out loss of every recipe, and of the float8 optimizer, beside high precision.

    python -m benchmarks.convergence TEXT_FILE

Trains the model of examples/train_lm.py, eagerly, once per seed and setting. Finished runs are
kept in the results file, so a stopped benchmark carries on where it was.
"""

import argparse
import json
from collections import Counter
from contextlib import contextmanager
from pathlib import Path
from statistics import mean
from unittest.mock import patch

import torch

import float8_scalar as f8
from benchmarks.timing import row, table
from examples import train_lm
from float8_scalar import kernels

# name -> (recipe, how it is fused, whether the optimizer is float8, and `weights`, if any)
SETTINGS = {
    "high precision": (None, "no", False),
    **{name: (name, "no", False) for name in train_lm.RECIPES},
    # Room for inputs up to 56, weights up to 1.75 and gradients up to 0.875.
    "fixed": (f8.Recipe.fixed(input=2.0**-3, weight=2.0**-8, grad=2.0**-16), "no", False),
    "speculative, fused": ("speculative", "yes", False),
    "speculative, compact": ("speculative", "compact", False),
    "float8 AdamW": (None, "no", True),
    "float8 weights": ("rowwise", "no", True, "float8"),
}


@contextmanager
def counting_guesses():
    """Counts the speculative casts, and those whose scale is not that of the layer's last one."""
    counts, last, prepare_each = Counter(), {}, kernels.prepare_each

    def counting(x, along_rows, along_columns, *states):
        results = prepare_each(x, along_rows, along_columns, *states)
        for made, (guess, *_) in zip(results, states, strict=True):
            if guess is not None:
                kind = ("inputs", "weights", "gradients")[guess.storage_offset() // 4]
                scale = (made.rows or made.columns).scale.item()
                counts[kind] += 1
                counts[f"missed {kind}"] += last.get(guess.data_ptr()) != scale
                last[guess.data_ptr()] = scale
        return results

    with patch.object(kernels, "prepare_each", counting):
        yield counts


def train(text_file, steps, seed, recipe, fuse, float8_optimizer, weights=None):
    options = [f"--steps={steps}", f"--seed={seed}", f"--fuse={fuse}"]
    args = train_lm.parser().parse_args([text_file, *options])
    text, held_out = train_lm.read_text(text_file, args.context)
    run = train_lm.Run(args, recipe, None, float8_optimizer, weights)
    with counting_guesses() as guesses:
        for _ in range(steps):
            run.train_step(text)
    curve = torch.tensor(run.losses).unfold(0, min(20, steps), min(20, steps)).mean(1)
    return {"held_out": run.held_out_loss(held_out), "curve": curve.tolist(), "guesses": guesses}


def plot(runs, steps, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 4), layout="constrained")
    loss, gap = figure.subplots(1, 2)
    curves = {name: torch.tensor([run["curve"] for run in seeds]) for name, seeds in runs.items()}
    base = curves["high precision"].mean(0)
    x = torch.linspace(0, steps, len(base) + 1)[1:]
    for name, curve in curves.items():
        loss.plot(x, curve.mean(0), label=name, linewidth=1)
        gap.plot(x, 100 * (curve.mean(0) / base - 1), linewidth=1)
    low, high = (100 * (edge / base - 1) for edge in curves["high precision"].aminmax(dim=0))
    gap.fill_between(x, low, high, color="0.88", label="high precision, range over seeds")
    loss.set(xlabel="step", ylabel="training loss, mean over seeds")
    gap.set(xlabel="step", ylabel="above high precision, %")
    loss.legend()
    gap.legend()
    figure.savefig(path, dpi=100)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text")
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--settings", nargs="+", choices=SETTINGS, default=SETTINGS)
    parser.add_argument("--results", type=Path, default=Path("out/convergence.json"))
    args = parser.parse_args()
    args.results.parent.mkdir(parents=True, exist_ok=True)
    done = json.loads(args.results.read_text()) if args.results.exists() else {}
    runs = {name: [] for name in ("high precision", "tensorwise", *args.settings)}
    for seed in range(args.seeds):
        for name in runs:
            key = f"{Path(args.text).name}, {args.steps} steps, seed {seed}, {name}"
            if key not in done:
                done[key] = train(args.text, args.steps, seed, *SETTINGS[name])
                args.results.write_text(json.dumps(done))
            runs[name].append(done[key])
            print(f"{key}: {done[key]['held_out']:.4f}", flush=True)

    bases = [mean(run["held_out"] for run in runs[n]) for n in ("high precision", "tensorwise")]
    columns = "Mean held-out loss", "Range over seeds", "Above high precision", "Above tensorwise"
    table("Held-out loss", "Setting", *columns)
    for name, seeds in runs.items():
        losses = [run["held_out"] for run in seeds]
        spread = f"{min(losses):.4f} to {max(losses):.4f}"
        row(name, f"{mean(losses):.4f}", spread, *(f"{mean(losses) / b - 1:+.2%}" for b in bases))
    kinds = "inputs", "weights", "gradients"
    table("Speculative guesses that missed", "Setting", *kinds)
    for name, seeds in runs.items():
        if counts := sum((Counter(run["guesses"]) for run in seeds), Counter()):
            row(name, *(f"{counts[f'missed {kind}'] / counts[kind]:.1%}" for kind in kinds))
    plot(runs, args.steps, args.results.with_suffix(".png"))


if __name__ == "__main__":
    main()
