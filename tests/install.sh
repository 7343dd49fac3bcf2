#!/usr/bin/env bash
# Installs the committed tree three ways, and runs the example on each outside the checkout.
set -euo pipefail
repo=$(cd "$(dirname "$0")/.." && pwd)
python=${PYTHON:-python3}
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
git clone --quiet "$repo" clone
cp clone/examples/train_lm.py .

check() { # the folder to install into, whether it must have the C extension, and what to install
    "$python" -m pip install --quiet --no-deps --no-cache-dir --target "$1" "$3"
    export PYTHONPATH="$work/$1"
    "$python" - "$work/$1" "$2" <<'PYTHON'
import sys
from float8_scalar import ops, passes
from float8_scalar.kernels.cpu import extension

assert all(module.__file__.startswith(sys.argv[1]) for module in (ops, passes, extension))
assert (extension.native is not None) == (sys.argv[2] == "yes")
PYTHON
    "$python" train_lm.py --steps 5 --width 32 --layers 1 --backend aot_eager --no-compare
    unset PYTHONPATH
}

CC=false check no-compiler no "git+file://$work/clone"
check from-git yes "git+file://$work/clone"
"$python" -m pip wheel --quiet --no-deps --wheel-dir wheels ./clone
check from-wheel yes wheels/*.whl
echo "all three installs work"
