"""Whole runs on images: the run folder's copies, and the commands that read them."""

import json

import numpy as np
import pytest

from benchmarks import pictures
from rl_core import BadInput
from rl_core.chat.marks import store_image
from rl_core.config.loading import BUNDLED
from rl_core.run.retrain import retrain
from rl_core.store.ledger import samples_of
from rl_core.system.images import image_cache
from tests.generator.pictured import Reference, mark
from tests.generator.vllm.real_vllm import ON_CPU
from tests.running import ROOT, rows, write_rows
from tests.vision_models import picture, vision_model


def on_pictures(folder, family="idefics3"):
    """All rows have the same text. Each picture is in two of them."""
    for seed in range(6):
        picture(seed).save(folder / f"{seed}.png")
    items = [{"prompt": prompt, "image": f"{seed}.png", "answer": "1"} for seed in range(6) for prompt in "AB"]
    data = write_rows(folder / "rows.jsonl", items)
    return (
        f"policy.model_name={vision_model(family)}",
        f"data.train={data}",
        "grpo.num_prompts_per_step=6",
        f"env.own.function={ROOT}/benchmarks/workloads.py:arbitrary",
    )


def assert_engines_agree(run):
    assert max(run.journal.series()["train/token_mult_prob_error"].values()) < 1.001
    assert all(row["fate"] == "trained" and len(row["images"]) == 1 for row in rows(run))


@pytest.mark.slow
def test_the_run_folder_has_each_image_once_and_is_enough_for_a_replay(train, tmp_path):
    run = train(*on_pictures(tmp_path), "policy.megatron_cfg.freeze_vision_tower=false")
    assert_engines_agree(run)
    named = {image.hash for step in (1, 2) for sample in samples_of(run.ledger.table(step)) for image in sample.images}
    assert {f"<image:{name}>" for name in named} == set(map(mark, range(6)))
    assert sorted(file.stem for file in run.images.folder.iterdir()) == sorted(named)

    for name in named:
        image_cache().path(name).unlink()
    compared = retrain(run, 1, ["policy.sequence_packing.share_prompts=false"])
    assert compared.same
    assert compared.original.grad_norm == pytest.approx(run.journal.series()["train/grad_norm"][1], rel=1e-4)


@pytest.mark.verify
def test_a_resume_refuses_other_pictures_under_the_same_names(train, tmp_path):
    run = train(*on_pictures(tmp_path, "qwen3_5"), "checkpointing={enabled: true, save_period: 1}")
    assert_engines_agree(train("grpo.max_num_steps=3", "grpo.max_num_epochs=2", resume=run))
    picture(9).save(tmp_path / "0.png")
    with pytest.raises(BadInput, match="training data has changed"):
        train("grpo.max_num_steps=4", resume=run)


@pytest.mark.verify
@pytest.mark.vllm
@pytest.mark.parametrize("family", ["idefics3", "qwen3_vl"])
def test_a_run_on_vllm_trains_the_tower_too(train, tmp_path, family):
    assert_engines_agree(
        train(*ON_CPU, *on_pictures(tmp_path, family), "policy.megatron_cfg.freeze_vision_tower=false")
    )


def test_the_demos_pictures_are_distinct_and_its_text_gives_no_hint():
    splits = [(BUNDLED / f"data/pictures-{name}.jsonl").read_text().splitlines() for name in pictures.SPLITS]
    train, validation = ([json.loads(line) for line in lines] for lines in splits)
    assert len({row["image"] for row in train + validation}) == len(train) + len(validation)
    assert {row["question"] for row in train + validation} == {pictures.QUESTION}
    assert set(np.bincount([int(row["answer"]) for row in validation])) == {len(validation) // 10}


@pytest.mark.verify
def test_the_demo_learns_to_read_digits_and_its_export_reads_them_in_transformers(train):
    run = train(recipe="demo-vision")
    first, *_, last = run.journal.series()["validation/accuracy"].values()
    assert last - first >= 0.3

    exported = Reference(run.final)
    right = 0
    for number in pictures.SPLITS["validation"][:10]:
        inputs = exported.inputs(store_image(pictures.row(number)["image"]) + pictures.QUESTION)
        assert inputs["pixel_values"].shape[-3:] == (3, 256, 256)
        reply = exported.model.generate(**inputs, max_new_tokens=8, do_sample=False)[0, inputs["input_ids"].shape[1] :]
        right += str(number % 10) in exported.processor.decode(reply, skip_special_tokens=True)
    assert right >= 6


@pytest.mark.verify
def test_the_example_learns_more_than_its_text_can_tell(train):
    rewards = list(train(recipe=str(ROOT / "examples/images/recipe.yaml")).journal.series()["train/reward"].values())
    assert np.mean(rewards[-5:]) > 0.7  # Without the pictures, no policy could earn over 0.5.
