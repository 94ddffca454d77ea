from pathlib import Path

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tests.envs.test_rewards import one_group
from tests.envs.workers.unruly import FAILS, SUCCEEDS
from tests.rollout.scripted import stage

SIZE = 8


@pytest.fixture(scope="module", params=["reward", "async_reward", "trl_reward"])
def scene(request, tmp_path_factory):
    function = f"env.own={{function: '{Path(__file__).with_name('unruly.py')}:{request.param}', timeout_s: 1}}"
    with stage(one_group(tmp_path_factory.mktemp("rows"), SIZE, function, "env.own.on_error=mask")) as scene:
        yield scene


@pytest.mark.slow
@settings(max_examples=5)
@given(actions=st.lists(st.sampled_from([*SUCCEEDS, *FAILS]), min_size=SIZE, max_size=SIZE))
@example(actions=list(SUCCEEDS))
@example(actions=list(FAILS))
@example(actions=["is cancelled", "nothing", "raises a group", "dawdles", "crashes", "nothing", "hangs", "prints"])
def test_whatever_a_reward_does_each_sample_has_its_own_result_or_its_own_failure(scene, actions):
    replies = (f"{action} {number}" for number, action in enumerate(actions))
    for number, sample in enumerate(scene.play(lambda *_: next(replies))):
        if actions[number] in FAILS:
            assert FAILS[actions[number]][1] in sample.failure
        else:
            assert (sample.reward, sample.failure) == (number, None)
