"""Seeded programs over float8 tensors, as Python source."""

import contextlib
import random
import warnings
from dataclasses import dataclass, field

import torch

import float8_scalar as f8
from tests.fuzz.modules import function_of
from tests.support import FORMATS, varied

BREAK = "torch._dynamo.graph_break()"
BLOCKS = [None, None, (1, None), (None, 1), (1, 4), (2, 2), (3, 5), (16, 4), (128, 128)]
TRANSPOSES = [
    *("{}.T", "{}.T", "{}.mT", "{}.H", "{}.mH", "{}.t()", "{}.adjoint()", "{}.transpose(-1, -2)"),
    *("{}.permute(1, 0)", "{}.swapaxes(0, 1)", "{}.movedim(0, -1)", "torch.einsum('ij->ji', {})"),
]
# `a` is float8, `b` is a matrix of its shape or a number, and `c` is a number. Every result that
# can be rounded later is exact in IEEE arithmetic, so that no back end may pick another code.
VIEWS = [
    *("{a}[1:]", "{a}[:-1]", "{a}[..., 1:]", "{a}[..., ::2]", "{a}[1]", "{a}[..., -1]", "{a}[:]"),
    *("{a}.reshape(-1)", "{a}.unsqueeze(0)", "{a}.detach()", "{a}.diagonal()", "{a}.chunk(2)[1]"),
    *("{a}.contiguous()", "{a}.narrow(-1, 1, 2)", "{a}.unflatten(-1, (2, -1))"),
]
COPIES = [
    *("{a} * {c}", "{a} / -4", "-{a}", "{a}.abs()", "{a}.relu()", "{a}.clone()", "{a}.flip(0)"),
    *("torch.cat([{a}, {a} * 2])", "{a}[[1, 0]]", "{a} + {b}", "{a} * {b}", "decode({a})"),
    "torch._foreach_mul([{a}], {c})[0]",
]
WRITES = [
    *("{a}.add_({b})", "{a}.mul_({c})", "{a}.mul_({b})", "{a} -= {b}", "{a}.neg_()", "{a}.relu_()"),
    *("{a}.fill_({c})", "{a}.zero_()", "{a}.copy_({b})", "{a}[0] = {c}", "{a}[..., 1:] *= {c}"),
    *("{a}.masked_fill_({b} > 0, {c})", "{a}.clamp_(min=0.25)", "torch.neg({b}, out={a})"),
    *("torch._foreach_mul_([{a}], {c})", "torch._foreach_add_([{a}], [{b}])"),
    *("torch._foreach_add_([{a}[0], {a}[1]], {c})", "torch._foreach_copy_([{a}], [{b}])"),
    "torch._foreach_add_([{b}], [{a}])",
]
RESULTS = ["{a}.sin()", "{a}.sum(0)", "{a} @ {a}.mT", "{a}.square().mean()"]
HOOK = "{a}.register_hook(double)"
CONTEXTS = {
    "none": contextlib.nullcontext,
    "save_on_cpu": torch.autograd.graph.save_on_cpu,
    "copies": lambda: torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda x: x),
    "no_grad": torch.no_grad,
    "inference_mode": torch.inference_mode,
}


def double(grad):
    return grad * 2


def decode(x):
    return x.dequantize() if isinstance(x, f8.Float8Tensor) else x.clone()


def stand_in(x, *_):
    """What `quantize` is to a program on plain tensors."""
    return x.clone()


def namespace(quantize=f8.quantize):
    return {
        "torch": torch,
        "quantize": quantize,
        "decode": decode,
        "double": double,
    }


@dataclass
class Program:
    """A function of a float8 tensor `t` and of plain tensors `x` and `y`, all of one shape."""

    seed: int
    shape: tuple
    dtype: torch.dtype
    cast: tuple  # the arguments of `quantize` that make `t`
    passed: str  # the view of that tensor which is passed
    gradients: bool
    context: str
    dynamic: bool
    stock: bool  # torch.compile, or else f8.compile
    lines: list = field(default_factory=list)
    returned: list = field(default_factory=list)
    owners: list = field(default_factory=list)  # the variables that are not views

    def inputs(self, quantize=f8.quantize, grow=0):
        """The arguments, and the leaves that get gradients. `grow` adds to both sizes."""
        shape = [size + grow for size in self.shape]
        source = varied(*shape, dtype=self.dtype, seed=self.seed).requires_grad_(self.gradients)
        t = eval(self.passed.format("t"), {"t": quantize(source, *self.cast), "torch": torch})
        x, y = (varied(*t.shape, dtype=self.dtype, seed=self.seed + i) for i in (1, 2))
        return {"t": t, "x": x.requires_grad_(self.gradients), "y": y}, [source, x]

    def source(self):
        body = [*self.lines, f"return {', '.join(self.returned)},"]
        return "def program(t, x, y):\n" + "".join(f"    {line}\n" for line in body)

    def function(self, quantize=f8.quantize):
        return function_of(self.source(), self.seed, namespace(quantize))

    def __str__(self):
        settings = {k: v for k, v in vars(self).items() if k not in ("lines", "returned", "owners")}
        return f"# {settings}\n{self.source()}"


def generate(seed, low_precision=True):
    """`low_precision` allows bfloat16, whose intermediate values Inductor does not round."""
    rng = random.Random(seed)
    gradients = rng.random() < 0.25
    contexts = ["save_on_cpu", "copies"] if gradients else ["no_grad", "inference_mode"]
    dtypes = [torch.float64, torch.bfloat16 if low_precision else torch.float32]
    program = Program(
        seed,
        shape=(rng.choice([3, 4, 6, 9]), rng.choice([4, 6, 10, 20])),
        dtype=rng.choice([torch.float32] * 6 + dtypes),
        cast=_cast(rng),
        passed=rng.choice(["{}"] * 22 + TRANSPOSES + ["{}[1:]", "{}[:, 1:]"]),
        gradients=gradients,
        context=rng.choice(["none"] * 4 + contexts),
        dynamic=rng.random() < 0.2,
        stock=rng.random() < 0.5,
    )
    float8, length = ["t"], rng.choice([1, 1, 2, 2, 2, 3, 3, 4, 6])
    for _ in range(40):
        if len(program.lines) < length:
            _extend(program, rng, float8)
    made = [line.split()[0] for line in program.lines if line.split()[1:2] == ["="]]
    made = [name for name in made if name.isidentifier()]
    program.returned = [*made[-1:], *rng.sample(made[:-1], min(len(made[:-1]), rng.randint(0, 2)))]
    if not made or rng.random() < 0.3:
        last = rng.choice(RESULTS + TRANSPOSES[:6]).replace("{}", "{a}").format(a=float8[-1])
        program.returned.append(last if _run(program, f"last = {last}") else "t + 0")
    return program


def _cast(rng):
    return rng.choice(FORMATS), rng.choice(BLOCKS), rng.choice([None, None, None, "pow2", "mx"])


def _run(program, line):
    """The variables after one more line on plain tensors, or None if torch refuses it."""
    names = namespace(stand_in) | program.inputs(stand_in)[0]
    try:
        with warnings.catch_warnings(action="ignore"):
            exec("\n".join(each for each in [*program.lines, line] if each != BREAK), names)
    except (RuntimeError, IndexError, TypeError, ValueError):
        return None
    return names


def _extend(program, rng, float8):
    names, new = _run(program, ""), f"v{len(program.lines)}"
    a = rng.choice(float8[-2:])
    plain = [n for n in names if n in ("x", "y") or (n[0] == "v" and n not in float8)]
    fitting = [n for n in plain if names[n].shape == names[a].shape]
    fields = {"a": a, "b": rng.choice(fitting or ["1.5"]), "c": rng.choice([2.0, -0.5, 3.0, 20.0])}
    kinds = {"transpose": 3, "view": 3, "copy": 2, "cast": 1.5, "break": 1.5}
    # torch crashes on a hook for a plain view whose base has been written since it was taken.
    kinds["hook"] = 2 * (program.gradients and (program.lines or ["t ="])[-1].startswith(f"{a} ="))
    kinds["write"] = 0.5 if a == "t" and ":" in program.passed else 5  # a limit, if compiled
    (kind,) = rng.choices(list(kinds), list(kinds.values()))
    if kind == "break":
        program.lines += [BREAK] if program.lines else []
        return
    template = {
        "transpose": f"{new} = " + rng.choice(TRANSPOSES).format(a),
        "view": f"{new} = " + rng.choice(VIEWS),
        "copy": f"{new} = " + rng.choice(COPIES),
        "write": rng.choice(WRITES),
        "cast": f"{new} = quantize({rng.choice(plain)}, *{_cast(rng)})",
        "hook": HOOK,
    }[kind]
    line = template.format(**fields)
    if program.gradients and ("_foreach_copy_" in line or "chunk" in line):  # torch's own limits
        return
    names = _run(program, line)
    if names is None or (new in names and not 0 < names[new].ndim <= 3):
        return
    if new in names and (names[new].numel() == 0 or (kind == "cast" and names[new].ndim != 2)):
        return
    program.lines.append(line)
    program.owners += [new] if kind in ("copy", "cast") else []
    if new in names and not any(part in template for part in ("{b}", "decode", "_foreach")):
        float8.append(new)
