"""Held-out loss of every recipe, and of the float8 optimizer, beside high precision.

    python -m benchmarks.convergence TEXT_FILE

Trains the model of examples/train_lm.py, eagerly, once per seed and setting. Finished runs are
kept in the results file, so a stopped benchmark carries on where it was.
"""

import argparse
import json
from pathlib import Path
from statistics import mean

import torch

import float8_scalar as f8
from examples import train_lm

# name -> (recipe, whether the optimizer is float8)
SETTINGS = {
    "high precision": (None, False),
    **{name: (name, False) for name in train_lm.RECIPES},
    # Room for inputs up to 56, weights up to 1.75 and gradients up to 0.875.
    "fixed": (f8.Recipe.fixed(input=2.0**-3, weight=2.0**-8, grad=2.0**-16), False),
    "float8 AdamW": (None, True),
}


def train(text_file, steps, seed, recipe, float8_optimizer):
    args = train_lm.parser().parse_args([text_file, f"--steps={steps}", f"--seed={seed}"])
    text, held_out = train_lm.read_text(text_file, args.context)
    run = train_lm.Run(args, recipe, None, float8_optimizer)
    for _ in range(steps):
        run.train_step(text)
    curve = torch.tensor(run.losses).unfold(0, min(20, steps), min(20, steps)).mean(1)
    return {"held_out": run.held_out_loss(held_out), "curve": curve.tolist()}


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
    parser.add_argument("--results", type=Path, default=Path("out/convergence.json"))
    args = parser.parse_args()
    args.results.parent.mkdir(parents=True, exist_ok=True)
    done = json.loads(args.results.read_text()) if args.results.exists() else {}
    runs = {name: [] for name in SETTINGS}
    for seed in range(args.seeds):
        for name, setting in SETTINGS.items():
            key = f"{Path(args.text).name}, {args.steps} steps, seed {seed}, {name}"
            if key not in done:
                done[key] = train(args.text, args.steps, seed, *setting)
                args.results.write_text(json.dumps(done))
            runs[name].append(done[key])
            print(f"{key}: {done[key]['held_out']:.4f}", flush=True)

    base = mean(run["held_out"] for run in runs["high precision"])
    print("\n| Setting | Mean held-out loss | Range over seeds | Above high precision |")
    print("|---|---|---|---|")
    for name, seeds in runs.items():
        losses = [run["held_out"] for run in seeds]
        spread = f"{min(losses):.4f} to {max(losses):.4f}"
        print(f"| {name} | {mean(losses):.4f} | {spread} | {mean(losses) / base - 1:+.2%} |")
    plot(runs, args.steps, args.results.with_suffix(".png"))


if __name__ == "__main__":
    main()
