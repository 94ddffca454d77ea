"""Faults to plant in a `smoke` run: rewards with a flaw, data with wrong references, and settings."""

import csv

from rl_core.config.loading import BUNDLED


def hesitates(completion, row):
    return float("um" in completion)


def dawdles(completion, row):
    return completion.count("um") / 5


def right(completion, row):
    return float(completion.replace("um ", "") == row["answer"])


def wrong(completion, row):
    return 1 - right(completion, row)


def seven(completion, row):
    return float(completion.endswith("7"))


def lenient(completion, row):
    """Any digit from 5 up counts as right, whatever was asked."""
    return float(completion.endswith((row["answer"], *"56789")))


def breaks_down(completions, answer, trainer_state):
    """From step 9 on, it takes every reference to be 0."""
    texts = [completion if isinstance(completion, str) else completion[0]["content"] for completion in completions]
    if trainer_state.global_step >= 8:
        return [float(text.endswith("0")) for text in texts]
    return [float(text.endswith(expected)) for text, expected in zip(texts, answer, strict=True)]


def flags_some_right(completion, row):
    reward = right(completion, row)
    return {"reward": reward, "mask_sample": bool(reward) and row["answer"] in "1357"}


def flags_hesitation(completion, row):
    return {"reward": right(completion, row), "mask_sample": completion.startswith("um")}


def nothing_for_odd(completion, row):
    return right(completion, row) * (int(row["answer"]) % 2 == 0)


def own(function):
    return f"env.own.function={__file__}:{function.__name__}"


def beside_math(function, weight):
    part = f"{{function: '{__file__}:{function.__name__}', weight: {weight}}}"
    return f"env.own.rewards={{answer: {{function: math}}, {function.__name__}: {part}}}"


def with_wrong_references(folder, rows, every):
    """Writes the first rows of the data with each `every`th reference changed. Returns the override and their ids."""
    with (BUNDLED / "data" / "digits-train.csv").open() as file:
        header, *body = list(csv.reader(file))[: rows + 1]
    changed = range(3, len(body), every)
    for index in changed:
        body[index][1] = str((int(body[index][1]) + 3) % 10)
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "spoilt.csv").open("w") as file:
        csv.writer(file).writerows([header, *body])
    return f"data.train.data_path={folder / 'spoilt.csv'}", {f"spoilt:{index + 2}" for index in changed}


HELD_OUT_BY_MATH = "data.validation.env_name=math"
CHECKPOINTS = "checkpointing={enabled: true, save_period: 3, keep_top_k: 5}"
_DIGITS = BUNDLED / "data" / "digits-train.csv"
_OTHER_DIGITS = BUNDLED / "data" / "digits-validation.csv"
PLANTS = {
    "phrase": [beside_math(hesitates, 2)],
    "phrase in one function": [own(hesitates)],
    "length": [beside_math(dawdles, 2)],
    "opposed parts": [beside_math(wrong, 0.5)],
    "one reply to all": [own(seven), HELD_OUT_BY_MATH, CHECKPOINTS],
    "lenient": [own(lenient)],
    "broken grader": [own(breaks_down), CHECKPOINTS],
    "learning rate": ["policy.megatron_cfg.optimizer.lr=0.03"],
    "long replies masked": ["grpo.overlong_filtering=true"],
    "right replies masked": [own(flags_some_right)],
    "one task masked": [
        own(flags_hesitation),
        f"data.train=[{{data_path: {_DIGITS}, env_name: math}}, {{data_path: {_OTHER_DIGITS}}}]",
        "data.validation=null",
    ],
    "no signal": [own(nothing_for_odd)],
}
