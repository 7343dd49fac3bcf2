"""Finding a model by its path or by its name on the Hugging Face hub."""

import re
from pathlib import Path

from float8_scalar.checkpoint.file_names import MISTRAL_STEM, SUFFIX

# Patterns, from the top of a model's folder, of its weights in other formats and of the state of
# its training. Some repositories hold the model four times.
OTHER_COPIES = (
    f"{MISTRAL_STEM}*", "pytorch_model*", "tf_model*", "flax_model*", "rust_model*", "model.pt*",
    "model.bin", "model.ckpt*", "*.gguf", "*.onnx*", "*.tflite", "original/*", "onnx/*",
    "openvino/*", "coreml/*", "metal/*", "checkpoint-*/*", "global_step*/*", "optimizer*",
    "scheduler.pt", "rng_state*", "training_args.bin",
)  # fmt: skip


def locate(name: str, **options: object) -> Path:
    """A local path as it is; else the download of a model. `options` go to `snapshot_download`."""
    path = Path(name).expanduser()
    looks_local = path.suffix == SUFFIX or (len(path.parts) > 1 and path.parent.is_dir())
    if path.exists() or looks_local or not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name):
        return path
    try:
        from huggingface_hub import snapshot_download
    except ImportError:
        raise ImportError(
            f"{name} is not a file or folder; to download models, pip install huggingface_hub"
        ) from None
    try:
        return Path(snapshot_download(name, ignore_patterns=list(OTHER_COPIES), **options))  # type: ignore[call-overload]
    except Exception as error:  # the hub's client raises those of its HTTP library too
        cause = (str(error).strip().splitlines() or [type(error).__name__])[0]
        raise OSError(
            f"{name} is not a file or folder, and downloading it failed: {cause}"
        ) from None
