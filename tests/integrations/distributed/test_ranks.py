"""Real processes over gloo on loopback. The checks themselves are in scenarios.py."""

import datetime
import os
import subprocess
import sys
from pathlib import Path

import pytest

EVERYWHERE = ["fsdp_with_every_recipe", "tensor_parallel", "ddp", "dtensors_of_float8", "refusals"]
STORED = ["fsdp_with_float8_weights", "float8_reduce_scatter"]
EVERYWHERE += STORED


def launch(ranks, names, folder):
    store = folder / f"store-{ranks}"
    processes = [
        subprocess.Popen(
            [
                sys.executable,
                "-m",
                "tests.integrations.distributed.test_ranks",
                str(rank),
                str(ranks),
                str(store),
                *names,
            ],
            cwd=Path(__file__).parents[3],
            env=os.environ | {"OMP_NUM_THREADS": "1"},
        )
        for rank in range(ranks)
    ]
    try:
        assert [process.wait(900) for process in processes] == [0] * ranks
    finally:
        for process in processes:
            process.kill()


def test_two_ranks_and_their_checkpoint_on_one_and_three(tmp_path):
    serving = ["evaluation_in_inference_mode", "quantized_tensor_parallel", "collectives_of_lists"]
    launch(2, [*EVERYWHERE, *serving, "fsdp_options", "tied_weights", "save", "resume"], tmp_path)
    launch(1, ["resume", "fsdp_with_every_recipe", *STORED], tmp_path)
    launch(
        3,
        [
            *EVERYWHERE,
            "fsdp_from_meta_and_state_dicts",
            "resume",
            "float8_weights_resume_and_stay_alike",
        ],
        tmp_path,
    )


@pytest.mark.parametrize(
    ("ranks", "names"),
    [
        (4, [*EVERYWHERE, "fsdp_with_tensor_parallel"]),
        (2, ["compiled", "fsdp_with_fused_modules", "fsdp_with_offloading", "fsdp_with_experts"]),
        (2, ["fsdp_with_each_feature", "thunder_inside_wrappers", "fsdp_with_float8_experts"]),
    ],
)
def test_scenarios(ranks, names, tmp_path):
    launch(ranks, names, tmp_path)


if __name__ == "__main__":
    import torch.distributed as dist

    from tests.integrations.distributed import scenarios

    rank, ranks, store = int(sys.argv[1]), int(sys.argv[2]), Path(sys.argv[3])
    timeout = datetime.timedelta(seconds=300)
    dist.init_process_group("gloo", store.as_uri(), timeout, ranks, rank)
    for name in sys.argv[4:]:
        getattr(scenarios, name)(rank, ranks, store.parent)
    dist.barrier()
    dist.destroy_process_group()
