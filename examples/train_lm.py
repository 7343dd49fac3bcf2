"""Train a small transformer in float8 beside a high-precision twin.

    python examples/train_lm.py [TEXT_FILE]
    torchrun --nproc-per-node 2 examples/train_lm.py --checkpoint out/checkpoints

The learning rate, a cap on the logits and the weight of a z-loss change on every step. They are
plain Python floats, and cost no recompile.
"""

import argparse
import math
import os
import shutil
import sys
import time
from collections import Counter
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import float8_scalar as f8

RECIPES = ["tensorwise", "rowwise", "rowwise_with_gw_hp", "blockwise", "mxfp8", "delayed"]
RECIPES += ["speculative"]


class GatedMLP(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.gate = nn.Linear(width, 3 * width, bias=False)
        self.up = nn.Linear(width, 3 * width, bias=False)
        self.down = nn.Linear(3 * width, width, bias=False)

    def forward(self, x):
        return self.down(F.silu(self.gate(x)) * self.up(x))


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.heads = width // 32
        self.norm1, self.norm2 = nn.RMSNorm(width), nn.RMSNorm(width)
        self.qkv = nn.Linear(width, 3 * width, bias=False)
        self.out = nn.Linear(width, width, bias=False)
        self.mlp = GatedMLP(width)

    def forward(self, x):
        q, k, v = self.qkv(self.norm1(x)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(self.norm2(x))


class LanguageModel(nn.Module):
    """Predicts the next byte, and returns the loss."""

    def __init__(self, width, layers, context):
        super().__init__()
        self.embed = nn.Embedding(256, width)
        self.position = nn.Parameter(0.02 * torch.randn(context, width))
        self.blocks = nn.ModuleList(Block(width) for _ in range(layers))
        self.norm = nn.RMSNorm(width)
        self.head = nn.Linear(width, 256, bias=False)
        nn.init.normal_(self.embed.weight, std=0.02)

    def forward(self, window, cap, z_weight):
        x = self.embed(window[:, :-1]) + self.position
        for block in self.blocks:
            x = block(x)
        logits = self.head(self.norm(x)).float().flatten(0, 1).clamp(-cap, cap)
        loss = F.cross_entropy(logits, window[:, 1:].flatten())
        return loss + z_weight * logits.logsumexp(-1).square().mean()


def read_text(path, context):
    """The first nine tenths to train on, and the rest held out. Any encoding is just bytes."""
    if path is None:
        from pydoc_data.topics import topics

        raw = "\n".join(dict.fromkeys(topics.values())).encode()
    else:
        try:
            raw = Path(path).read_bytes()
        except OSError as error:
            sys.exit(f"cannot read {path}: {error.strerror}")
    if len(raw) < 20 * context:
        sys.exit(f"{path} has {len(raw)} bytes; a context of {context} needs {20 * context}")
    text = torch.frombuffer(bytearray(raw), dtype=torch.uint8)
    return text.tensor_split([len(text) * 9 // 10])


def schedule(step, steps):
    """The factor of the learning rate, the cap on the logits, and the weight of the z-loss."""
    done = step / steps
    warm_up = min(1.0, (step + 1) / (0.05 * steps))
    return warm_up * (0.525 + 0.475 * math.cos(math.pi * done)), 10 + 20 * done, 1e-4 * (1 - done)


class Run:
    """One model in training. `recipe=None` is high precision; `compile=None` is eager."""

    def __init__(self, args, recipe, compile=None, float8_optimizer=False, weights=None):
        self.args, self.step, self.losses, self.timed = args, 0, [], []
        self.rank, self.ranks = (dist.get_rank(), dist.get_world_size()) if sharded() else (0, 1)
        torch.manual_seed(args.seed)
        self.model = LanguageModel(args.width, args.layers, args.context).to(args.device)
        if recipe is not None:
            f8.convert(
                self.model, recipe, filter=lambda module, name: name != "head", weights=weights
            )
            if args.fuse != "no":
                f8.fuse(self.model, compact=args.fuse == "compact")
        if sharded():
            shard(self.model, recipe)
        adamw = f8.optim.AdamW if float8_optimizer else torch.optim.AdamW
        self.optimizer = adamw(self.model.parameters(), lr=args.lr, betas=(0.9, 0.99))
        self.loss, self.update = self.model, self.optimizer.step
        if compile is not None:
            self.loss, self.update = compile(self.model, "model"), compile(self.update, "optimizer")

    def autocast(self):
        return torch.autocast("cuda", torch.bfloat16, enabled=self.args.device == "cuda")

    def train_step(self, text):
        args, started = self.args, time.perf_counter()
        # Seeded by the step, so that twins and resumed runs see the same batches.
        generator = torch.Generator().manual_seed(args.seed * 1_000_003 + self.step)
        windows = text.unfold(0, args.context + 1, 1)
        starts = torch.randint(len(windows), (self.ranks, args.batch), generator=generator)
        batch = windows[starts[self.rank]].to(args.device, torch.long)
        factor, cap, z_weight = schedule(self.step, args.steps)
        for group in self.optimizer.param_groups:
            group["lr"] = args.lr * factor
        with self.autocast():
            loss = self.loss(batch, cap, z_weight)
        loss.backward()
        self.update()
        self.optimizer.zero_grad()
        self.step += 1
        self.losses.append(loss.item())
        self.timed.append(time.perf_counter() - started)

    @torch.no_grad()
    def held_out_loss(self, text):
        windows = text.unfold(0, self.args.context + 1, self.args.context)[:2048]
        total = 0.0
        for batch in windows.to(self.args.device, torch.long).split(self.args.batch):
            with self.autocast():
                total += self.model(batch, 30.0, 0.0).item() * len(batch)
        return total / len(windows)

    def tokens_per_second(self):
        """From the median step, which leaves out compilation."""
        seconds = sorted(self.timed)[len(self.timed) // 2] if self.timed else math.nan
        return self.ranks * self.args.batch * self.args.context / seconds

    def state(self):
        from torch.distributed.checkpoint.state_dict import get_state_dict

        model, optimizer = get_state_dict(self.model, self.optimizer)
        return {"model": model, "optimizer": optimizer, "losses": repr(self.losses)}

    def save(self, folder):
        """A checkpoint gets its final name only once it is whole, so a kill cannot spoil it."""
        import torch.distributed.checkpoint as dcp

        partial, final = folder / "partial", folder / f"step-{self.step:09}"
        dcp.save(self.state(), checkpoint_id=partial, no_dist=not sharded())
        if self.rank == 0:
            partial.rename(final)
            for older in sorted(folder.glob("step-*"))[:-1]:
                shutil.rmtree(older)
        if sharded():
            dist.barrier()

    def resume(self, folder):
        import torch.distributed.checkpoint as dcp
        from torch.distributed.checkpoint.state_dict import set_state_dict

        latest = max(folder.glob("step-*"), default=None)
        if latest is None:
            return
        state = self.state()
        dcp.load(state, checkpoint_id=latest, no_dist=not sharded())
        parts = {"model_state_dict": state["model"], "optim_state_dict": state["optimizer"]}
        set_state_dict(self.model, self.optimizer, **parts)
        self.losses = [float(loss) for loss in state["losses"][1:-1].split(",")]
        self.step = len(self.losses)
        say(f"resumed from step {self.step}")


def sharded():
    return dist.is_available() and dist.is_initialized()


def shard(model, recipe):
    from torch.distributed.fsdp import fully_shard

    from float8_scalar.integrations.distributed import enable_float8_all_gather

    if recipe is not None:
        enable_float8_all_gather(model)
    for module in (*model.blocks, model):
        fully_shard(module)


def say(text):
    if not sharded() or dist.get_rank() == 0:
        print(text, flush=True)


def counting(compile, backend, graphs):
    """`compile`, with the graphs of each function counted in `graphs`."""

    def compile_counted(function, name):
        def counted(graph, inputs):
            compiled = torch._dynamo.lookup_backend(backend)(graph, inputs)
            graphs[name] += 1
            return compiled

        return compile(function, backend=counted)

    return compile_counted


def train(args, text, name, recipe, graphs):
    torch.compiler.reset()
    compile = None if args.backend == "none" else counting(f8.compile, args.backend, graphs)
    run = Run(args, recipe, compile, args.float8_optimizer and recipe is not None)
    folder = args.checkpoint and args.checkpoint / name.replace(" ", "-")
    if folder:
        run.resume(folder)
    say(
        f"{name}: training" + (" (the first step compiles, which takes a while)" if compile else "")
    )
    while run.step < args.steps:
        run.train_step(text)
        if run.step == 1 or run.step % max(args.steps // 10, 1) == 0:
            say(f"  step {run.step:5}/{args.steps}  loss {run.losses[-1]:.4f}")
        if folder and (run.step % args.save_every == 0 or run.step == args.steps):
            run.save(folder)
    return run


def stock_graphs(args, text, steps):
    """Counted without generating code, which changes no count and saves minutes."""
    torch.compiler.reset()
    graphs = Counter()
    run = Run(args, args.recipe, counting(torch.compile, "aot_eager", graphs))
    for _ in range(steps):
        run.train_step(text)
    return graphs


def plot(runs, path):
    try:
        from matplotlib.figure import Figure
    except ImportError:
        return say('no plot: it needs matplotlib (pip install "float8-scalar[plot]")')
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for name, run in runs.items():
        axes.plot(run.losses, label=name, linewidth=1, alpha=0.8)
    axes.set(xlabel="step", ylabel="training loss (nats per byte)")
    axes.legend()
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=150)
    say(f"loss plot: {path}")


def positive(text):
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not a positive integer")
    return int(text)


def parser():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("text", nargs="?", help="any text file (default: Python's own help topics)")
    add("--recipe", choices=RECIPES, default="speculative")
    add("--fuse", choices=["yes", "no", "compact"], default="yes", help="see f8.fuse")
    add(
        "--float8-optimizer",
        action=argparse.BooleanOptionalAction,
        default=True,
        help="keep AdamW's state in float8",
    )
    # A shorter run stops where the loss falls steeply, and there twins differ by 2% either way.
    add("--steps", type=positive, default=1200)
    add("--batch", type=positive, default=16, help="sequences per step and rank")
    add("--context", type=positive, default=64)
    add("--width", type=positive, default=128, help="a multiple of 32")
    add("--layers", type=positive, default=2)
    add("--lr", type=float, default=3e-3)
    add("--seed", type=int, default=0)
    add("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    add("--backend", default="inductor", help="a torch.compile back end, or none")
    add("--no-compare", action="store_true", help="skip the twin and stock torch.compile")
    add("--checkpoint", type=Path, help="a folder to save to and resume from")
    add("--save-every", type=positive, default=100)
    add("--plot", type=Path, default=Path("out/loss.png"))
    return parser


def main():
    args = parser().parse_args()
    if args.width % 32:
        sys.exit(f"--width is {args.width}; accepted is a multiple of 32")
    text, held_out = read_text(args.text, args.context)
    if "RANK" in os.environ:
        if args.device == "cuda":
            torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        dist.init_process_group("nccl" if args.device == "cuda" else "gloo")
    say(f"{len(text):,} bytes of training text, on {args.device}")

    recipes = {f"float8 {args.recipe}": args.recipe}
    if not args.no_compare:
        recipes["high precision"] = None
    graphs = {name: Counter() for name in recipes}
    with f8.use_kernels() as kernels:
        runs = {name: train(args, text, name, each, graphs[name]) for name, each in recipes.items()}
    counts = {f"f8.compile, {args.steps} steps": next(iter(graphs.values()))}
    if not args.no_compare and args.backend != "none":
        say("counting the graphs of stock torch.compile")
        steps = min(args.steps, 6)
        counts[f"torch.compile, {steps} steps"] = stock_graphs(args, text, steps)

    say(f"\n{'':26}{'held-out loss':>14}{'tokens/s':>12}")
    for name, run in runs.items():
        say(f"{name:26}{run.held_out_loss(held_out):14.4f}{run.tokens_per_second():12,.0f}")
    if args.device == "cpu":
        say("(A CPU has no float8 arithmetic: here it shows the numerics, not the speed.)")
    say(f"\n{'graphs compiled':26}{'model':>14}{'optimizer':>12}")
    for name, count in counts.items():
        say(f"{name:26}{count['model']:14}{count['optimizer']:12}")
    say("\nkernels that ran")
    for work, names in kernels.items():
        say(f"  {work:24}{', '.join(sorted(names))}")
    if not sharded() or dist.get_rank() == 0:
        plot(runs, args.plot)
    if sharded():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
