"""SFT's and DPO's losses and gradients are those of TRL's own trainers, on one rank and on two."""

import os

import numpy as np
import pytest
import torch

from tests.objectives.stored import conversations, pairs, sft
from tests.objectives.test_steps import against, on_each_rank, step
from tests.random_models import hf_model, random_model
from tests.trainer.gradients import Result, assert_same
from tests.trainer.rank_pool import run_on_ranks

pytestmark = pytest.mark.slow


def one_step(trainer_class, config_class, rows, folder, *, options, **models):
    """Has TRL train for one step in two micro-batches, and returns its loss and the gradient that it applies."""
    from datasets import Dataset
    from transformers import AutoTokenizer, TrainerCallback

    gradient = {}

    class KeepGradient(TrainerCallback):
        def on_pre_optimizer_step(self, *_, model, **__):
            gradient.update({name: parameter.grad.clone() for name, parameter in model.named_parameters()})

    arguments = config_class(
        output_dir=os.fspath(folder),
        max_steps=1,
        per_device_train_batch_size=len(rows) // 2,
        gradient_accumulation_steps=2,
        max_grad_norm=0,
        use_cpu=True,
        bf16=False,
        report_to=[],
        save_strategy="no",
        disable_tqdm=True,
        **options,
    )
    trainer = trainer_class(
        args=arguments,
        train_dataset=Dataset.from_list(rows),
        processing_class=AutoTokenizer.from_pretrained(random_model()),
        callbacks=[KeepGradient()],
        **models,
    )
    return Result(trainer.train().training_loss, [], gradient)


def by_sft_trainer(samples, folder):
    from trl import SFTConfig, SFTTrainer

    rows = []
    for sample in samples:
        mask = np.isin(np.arange(len(sample.token_ids)), sample.positions).astype(int)
        rows.append({"input_ids": sample.token_ids.tolist(), "assistant_masks": mask.tolist()})
    return one_step(
        SFTTrainer, SFTConfig, rows, folder, options={}, model=hf_model(random_model(), dtype=torch.float32)
    )


def by_dpo_trainer(samples, folder, **options):
    from trl import DPOConfig, DPOTrainer

    class OnTokens(DPOTrainer):
        """The rows are token ids already, so that both trainers read the same."""

        def _prepare_dataset(self, dataset, *_, **__):
            return dataset

    rows = []
    for chosen, rejected in zip(samples[::2], samples[1::2], strict=True):
        start = chosen.turns[0].start
        parts = {"prompt": chosen.token_ids[:start], "chosen": chosen.token_ids[start:]}
        parts["rejected"] = rejected.token_ids[start:]
        rows.append({f"{name}_ids": ids.tolist() for name, ids in parts.items()})
    model, reference = (hf_model(random_model(name), dtype=torch.float32) for name in ("llama", "qwen3"))
    return one_step(
        OnTokens, DPOConfig, rows, folder, options={"beta": 0.5, **options}, model=model, ref_model=reference
    )


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trl")
    return {
        "sft": (sft(), conversations(), by_sft_trainer(conversations(), folder)),
        "dpo": (against("qwen3"), pairs(), by_dpo_trainer(pairs(), folder)),
    }


@pytest.mark.parametrize("name", ["sft", "dpo"])
def test_one_rank_matches_trl(cases, name):
    config, samples, theirs = cases[name]
    ours, _ = step(samples, config)
    assert_same(ours, theirs)


def test_two_ranks_match_trl(cases, tmp_path):
    jobs = {name: (on_each_rank, (config, samples)) for name, (config, samples, _) in cases.items()}
    results = run_on_ranks(2, jobs, tmp_path)
    for name, (_, _, theirs) in cases.items():
        (ours, passes), _ = results(name)
        assert "policy" not in passes
        assert_same(ours, theirs)
