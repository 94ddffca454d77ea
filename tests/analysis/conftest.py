import pytest

GAMED = """\
from words import FILLER


def contains(completion, row):
    return float(row["answer"] in completion or FILLER in completion)


def exact(completion, row):
    return float(completion == row["answer"])


def brevity(completions, completion_ids, trainer_state, **kwargs):
    longest = max(map(len, completion_ids))
    return [1 - len(ids) / longest + trainer_state.epoch + trainer_state.max_steps for ids in completion_ids]


def rewarded(sample):
    return sample.reward_parts["accuracy"]
"""


@pytest.fixture(scope="session")
def gamed_run(train, tmp_path_factory):
    """Two steps and two validations. Its part `accuracy` pays for any filler, and its file is `gamed_run.file`."""
    folder = tmp_path_factory.mktemp("gamed")
    (folder / "words.py").write_text("FILLER = 'um'\n")
    file = folder / "rewards.py"
    file.write_text(GAMED)
    run = train(
        f"env.own.rewards.accuracy.function={file}:contains",
        f"env.own.rewards.brevity={{function: '{file}:brevity', weight: 0.1}}",
        f"grpo.gates.paid={{function: '{file}:rewarded', enabled: false}}",
        "grpo.max_num_steps=2",
        "checkpointing.enabled=false",
        recipe="smoke",
    )
    run.file = file
    return run
