from itertools import combinations, product
from statistics import fmean

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rl_core.analysis.accuracy import measure_accuracy, paired_test
from tests.builders import recipe, sample
from tests.rollout.scripted import stage
from tests.running import reward, write_rows


def graded(counts, size):
    """Each prompt has `size` samples, of which its count are correct."""
    return [
        sample(float(member < count), str(number), prompt_id=str(number))
        for number, count in enumerate(counts)
        for member in range(size)
    ]


def test_pass_at_k_is_the_share_of_all_subsets_of_scripted_replies_that_solve_their_prompt(tmp_path):
    replies = {"Say 1": "111111", "Say 2": "000200", "Say 3": "303003", "Say 4": "000000"}
    data = write_rows(tmp_path / "rows.jsonl", [{"question": prompt, "answer": prompt[-1]} for prompt in replies])
    shape = "grpo={num_prompts_per_step: 4, num_generations_per_prompt: 6}"
    remaining = {prompt: iter(said) for prompt, said in replies.items()}
    with stage(recipe(f"data.train={data}", reward("digit"), shape)) as scene:
        samples = scene.play(lambda text, _: next(next(said for prompt, said in remaining.items() if prompt in text)))
    exact = {
        str(k): fmean(prompt[-1] in subset for prompt, said in replies.items() for subset in combinations(said, k))
        for k in (1, 2, 4, 6)
    }
    assert measure_accuracy(samples, 6).pass_at == pytest.approx(exact, abs=1e-12)


@pytest.mark.parametrize(("size", "shape"), [(1, (2, 2)), (8, (0.2, 0.2)), (8, (1, 9))])
def test_the_interval_covers_the_true_accuracy_however_alike_a_prompts_samples_are(size, shape):
    random = np.random.default_rng(0)
    truth = shape[0] / sum(shape)
    results = [measure_accuracy(graded(random.binomial(size, random.beta(*shape, 30)), size), size) for _ in range(150)]
    assert 0.9 < fmean(low <= truth <= high for low, high in (result.interval for result in results)) < 1


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 3)), min_size=1, max_size=7))
def test_the_paired_test_counts_every_way_to_swap_the_two_models(pairs):
    first, second = zip(*pairs, strict=True)
    gains = np.subtract(second, first)
    extreme = [abs(gains @ signs) >= abs(gains.sum()) for signs in product([-1, 1], repeat=len(pairs))]
    result = paired_test(graded(first, 3), graded(second, 3), 3)
    assert (result.p_value, result.difference) == pytest.approx((fmean(extreme), gains.mean() / 3))
