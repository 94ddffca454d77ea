"""The hub is replaced by rows of our own, in the columns of the real datasets."""

import pytest
from datasets import Dataset, load_from_disk

from rl_core import BadInput
from rl_core.data.prepare import ANY_LENGTH, prepare_datasets
from tests.builders import recipe


def verl_row(question, answer):
    return {"prompt": [{"role": "user", "content": question}], "reward_model": {"ground_truth": answer}, "ability": "M"}


def with_solution(question, answer):
    return {"solution": "It is plain.", "problem": question, "answer": answer}


HUB = {
    "OpenMathInstruct-2": (
        [("nvidia/OpenMathInstruct-2", None, "train_1M")],
        lambda question, answer: {"problem": question, "generated_solution": "So.", "expected_answer": answer},
    ),
    "DeepScaler": ([("agentica-org/DeepScaleR-Preview-Dataset", None, "train")], with_solution),
    "DAPOMath17K": ([("BytedTsinghua-SIA/DAPO-Math-17k", None, "train")], verl_row),
    "DAPOMathAIME2024": ([("BytedTsinghua-SIA/AIME-2024", None, "train")], verl_row),
    "AIME2024": ([("HuggingFaceH4/aime_2024", None, "train")], with_solution),
    "AIME2025": (
        [("opencompass/AIME2025", f"AIME2025-{part}", "test") for part in ("I", "II")],
        lambda question, answer: {"question": question, "answer": answer},
    ),
    "AIME2026": (
        [("MathArena/aime_2026", None, "train")],
        lambda question, answer: with_solution(question, int(answer)),
    ),
    "gsm8k": (
        [("openai/gsm8k", "main", "train")],
        lambda question, answer: {"question": question, "answer": f"Count.\n#### {answer}"},
    ),
}


@pytest.mark.parametrize("name", HUB)
def test_a_known_name_reads_its_splits_and_columns(name, tmp_path, monkeypatch):
    splits, row = HUB[name]
    asked = []

    def load_split(hub_name, subset, split, revision):
        asked.append((hub_name, subset, split))
        Dataset.from_list([row(f"{subset}: {n}?", str(n)) for n in range(20)]).save_to_disk(tmp_path / str(subset))
        return load_from_disk(tmp_path / str(subset)), None

    monkeypatch.setattr("rl_core.data.sources.load_split", load_split)
    config = recipe("data.train=null", f"data.train.dataset_name={name}")
    prepared = prepare_datasets(config, {}, None, ANY_LENGTH)
    prompts = [prompts[n] for prompts in prepared.train + prepared.validation for n in range(len(prompts))]
    assert asked == splits and len(prompts) == 20 * len(splits)
    assert all(prompt.messages[-1]["content"].endswith(f" {prompt.answer}?") for prompt in prompts)
    assert sum(map(len, prepared.validation)) == (name == "OpenMathInstruct-2")


def test_a_dataset_that_cannot_be_had_says_how_to_give_a_copy(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    with pytest.raises(BadInput, match=r"(?s)MathArena/aime_2026.*data.train.data_path=FILE"):
        prepare_datasets(recipe("data.train=null", "data.train.dataset_name=AIME2026"), {}, None, ANY_LENGTH)
