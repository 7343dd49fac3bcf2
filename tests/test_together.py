"""Features in combination, long runs, and threads. tests/integrations/distributed adds FSDP2."""

import gc
from concurrent.futures import ThreadPoolExecutor

import pytest

import float8_scalar as f8
from tests.support import assert_same
from tests.together import FACTORS, Trainer, check_combination, pairwise


@pytest.mark.parametrize("case", list(pairwise(FACTORS)), ids=lambda case: str([*case.values()]))
def test_a_combination_matches_eager_and_resumes_bit_for_bit(case, tmp_path):
    check_combination(case, tmp_path)


def test_2000_steps_add_no_objects_and_no_graphs():
    def alive():
        gc.collect()
        return len(gc.get_objects())

    trainer = Trainer("delayed", "aot_eager")
    trainer.run(range(20))
    before = alive()
    trainer.run(range(20, 2020))
    assert alive() - before < 200 and trainer.counter.frame_count == 1


def test_two_threads():
    def work(recipe):
        with f8.strict(recipe == "delayed"):
            grad = Trainer(recipe).run(range(30))[1]
            for _ in range(200 * (recipe != "delayed")):
                grad = grad + f8.quantize(grad)[0].sum() * 0  # decodes, which strict forbids
        return grad

    recipes = ["delayed", "rowwise", "delayed", "mxfp8"]
    with ThreadPoolExecutor(2) as pool:
        together = list(pool.map(work, recipes))
    for pair in zip(together, map(work, recipes), strict=True):
        assert_same(*pair)


@pytest.mark.parametrize("recompute", ["inside", "around"])
def test_thunderfx_with_checkpointing_and_autocast(recompute, tmp_path):
    case = {"recipe": "mxfp8", "backend": "thunderfx", "autocast": True, "recompute": recompute}
    check_combination(case, tmp_path)
