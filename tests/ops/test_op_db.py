"""Every operator in PyTorch's database, against the dequantized tensor."""

import json
import subprocess
import sys
from pathlib import Path

# operator -> (what the failure says, why)
EXCEPTIONS = {
    "view_as_complex": ("reinterpret", "it must alias memory that holds plain values"),
    "addbmm": ("cannot be resized", "a sample grows the in-place form's target from 1 element"),
    "quantile": (
        "gradient, ",
        "from torch 2.14, a subclass's gradient may go to another tied value",
    ),
    "nanquantile": ("gradient, ", "as quantile"),
}


def test_op_db(tmp_path):
    report = tmp_path / "report.json"
    command = [sys.executable, "-m", "tests.ops.op_db_sweep", str(report)]
    subprocess.run(command, check=True, cwd=Path(__file__).parents[2])
    results = json.loads(report.read_text())

    failed = {name: r for name, r in results.items() if "wrong" in r or "error" in r}
    for name, result in failed.items():
        assert name in EXCEPTIONS, (name, result)
        assert all(EXCEPTIONS[name][0] in result[kind] for kind in result if kind != "passed")
    # The jiterator ops are listed for CPU but run on CUDA only.
    ran = {name for name, r in results.items() if r["passed"] or name in failed}
    assert all(name.startswith("jiterator") for name in results.keys() - ran)
    assert len(ran) > 600 and len(failed) <= 0.01 * len(ran)
