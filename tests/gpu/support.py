"""What the GPU tests share. Each piece also works on the CPU, for their rehearsal."""

from contextlib import contextmanager

import pytest
import torch

# Float8 tensor cores keep about 14 bits of a running sum.
SUM_ERROR = 2.0**-9


def tiny_llama(device):
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 256, "hidden_size": 128, "intermediate_size": 256}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=1, num_attention_heads=2)
    return transformers.LlamaForCausalLM(config).to(device)


@contextmanager
def no_sync(device):
    if device.type == "cuda":
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        if device.type == "cuda":
            torch.cuda.set_sync_debug_mode("default")


def captured(step, device):
    """A function that replays `step` as a CUDA graph, and gives its results. A sync would raise."""
    if device.type != "cuda":
        step()
        return step
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    with torch.cuda.graph(graph, stream=stream):
        results = step()

    def replay():
        graph.replay()
        return results

    return replay
