"""`grpo.carry_over_groups`: which step takes which group, when the test decides the order in which groups finish."""

import asyncio
import json
from collections import Counter
from contextlib import closing
from dataclasses import replace
from random import Random

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from rl_core import BadInput, RunFailed
from rl_core.algorithm.rewards import select_groups
from rl_core.cluster.event_loop import EventLoop
from rl_core.data.sampler import PromptSampler
from rl_core.envs.conversation import Outcome, SamplingContext
from rl_core.rollout.carrying import CarryingQueue
from rl_core.rollout.collector import Collector
from rl_core.rollout.fixed import FixedQueue
from rl_core.rollout.settled import SettledPrompts
from rl_core.run.preflight import preflight
from rl_core.store.checkpoints import Progress
from tests.builders import smoke
from tests.rollout.scripted import Scripted
from tests.running import write_rows

CORRECTED = "loss_fn.use_importance_sampling_correction=true"
PROMPTS = 13


@pytest.fixture(scope="module")
def checked(tmp_path_factory):
    folder = tmp_path_factory.mktemp("carrying")
    data = write_rows(folder / "rows.jsonl", [{"question": f"Say {n}", "answer": str(n)} for n in range(PROMPTS)])
    with closing(EventLoop()) as loop:
        yield preflight(smoke(f"data.train={data}", "data.validation=null"), loop, folder), loop


class HeldGroups:
    """An environment whose groups finish when they are told to. It knows a group by its prompt's position."""

    def __init__(self, is_varied):
        self.is_varied = is_varied
        self.held = {}
        self.started = []
        self.error = None

    async def roll_out_group(self, conversations):
        position = conversations[0].affinity
        self.started.append(position)
        for conversation in conversations:
            await conversation.reply()
        self.held[position] = asyncio.Event()
        await self.held[position].wait()
        if self.error:
            raise self.error
        return [Outcome(reward=member * self.is_varied(position)) for member in range(len(conversations))]


class Run:
    """The real queue and collector. Whenever the queue waits, the held group that `choose` names finishes."""

    def __init__(self, checked, choose, progress=None, is_varied=lambda position: True, streaks=None, **grpo):
        passed, self.loop = checked
        self.choose = choose
        self.progress = progress or Progress()
        grpo = {"num_generations_per_prompt": 2, "max_num_steps": None} | grpo
        self.recipe = smoke(CORRECTED, f"grpo={json.dumps(grpo)}")
        self.environment = HeldGroups(is_varied)
        self.generator = Scripted(passed.plan.chat, lambda *_: [5])
        self.generator.version = self.progress.step
        collector = Collector(
            self.recipe,
            SamplingContext(self.generator, passed.plan.chat, 512, 4, 1.0),
            dict.fromkeys(passed.environments.by_name, self.environment),
            PromptSampler(passed.datasets.train, self.recipe),
            step=self.progress.step,
            position=self.progress.position,
            unfinished=self.progress.unfinished,
            settled=SettledPrompts(0, streaks or {}),
        )
        queue_type = CarryingQueue if self.recipe.grpo.carry_over_groups else FixedQueue
        self.queue = queue_type(collector, passed.datasets, self.loop, self.finish_one)

    def finish_one(self):
        self.loop.run(self._finish_one)

    async def _finish_one(self):
        await settle()
        if self.environment.held:
            self.environment.held.pop(self.choose(sorted(self.environment.held))).set()
        await settle()

    def step(self):
        step = self.progress.step + 1
        self.streamed = []
        draw = self.queue.draw(step, None if self.recipe.grpo.use_dynamic_sampling else self.streamed.extend)
        self.loop.run(settle)
        self.generator.version = step
        self.progress = Progress(step=step, position=draw.position, unfinished=draw.unfinished)
        return draw

    def steps(self, most=99):
        for _ in range(most):
            if self.queue.has_step_after(self.progress):
                yield self.step()


async def settle():
    """Lets every task run until it is held. None of them waits for a thread or a socket."""
    for _ in range(30):
        await asyncio.sleep(0)


def ages(draw, step):
    return [step - 1 - sample.weight_version for sample in draw.samples]


def identities(draws):
    return Counter((sample.prompt_id, sample.seed) for draw in draws for sample in draw.samples)


@st.composite
def shapes(draw):
    size = draw(st.integers(1, 4))
    age = draw(st.integers(1, 3))
    shape = {"num_prompts_per_step": size, "carry_over_max_age": age}
    shape["carry_over_groups"] = draw(st.integers(1, size * age))
    return shape | {
        "max_num_steps": draw(st.none() | st.integers(1, 8)),
        "max_num_epochs": draw(st.none() | st.integers(1, 2)),
    }


ORDERS = st.sampled_from([min, max]) | st.integers(0, 99).map(lambda seed: Random(seed).choice)


def test_a_step_takes_the_first_groups_to_finish_and_waits_for_one_that_has_reached_the_age(checked):
    run = Run(checked, max, num_prompts_per_step=2, carry_over_groups=1, carry_over_max_age=2, max_num_steps=4)
    draws = list(run.steps())
    assert [draw.unfinished for draw in draws] == [(0,), (0,), (5,), ()]
    assert [ages(draw, step)[::2] for step, draw in enumerate(draws, 1)] == [[0, 0], [0, 0], [2, 0], [1, 0]]
    assert [draw.metrics["train/prompts/overdue"] for draw in draws] == [0, 0, 1, 0]
    assert [draw.metrics["train/prompts/carried"] for draw in draws] == [1, 1, 1, 0]
    assert [sample.id for sample in draws[2].samples] == ["1-0-0", "1-0-1", "3-1-0", "3-1-1"]


@pytest.mark.slow
@settings(max_examples=25)
@given(shape=shapes(), choose=ORDERS, stop=st.integers(0, 4))
@example(shape={"num_prompts_per_step": 2, "carry_over_groups": 6, "carry_over_max_age": 3}, choose=max, stop=0)
def test_the_samples_are_those_of_a_run_that_waits_and_each_is_taken_once_also_across_a_resume(
    checked, shape, choose, stop
):
    first = Run(checked, choose, **shape)
    draws = list(first.steps(stop))
    first.queue.abandon()
    resumed = Run(checked, choose, first.progress, **shape)
    for draw in resumed.steps():
        draws.append(draw)
        assert set(resumed.streamed) <= set(draw.samples) and len(set(resumed.streamed)) == len(resumed.streamed)
        assert len(draw.unfinished) <= shape["carry_over_groups"]
    assert not resumed.environment.held and not resumed.progress.unfinished

    waiting = list(Run(checked, min, **shape | {"carry_over_groups": 0}).steps())
    assert identities(draws) == identities(waiting) and set(identities(draws).values()) == {1}
    assert [(len(draw.samples), draw.last) for draw in draws] == [(len(draw.samples), draw.last) for draw in waiting]
    assert len({sample.id for draw in draws for sample in draw.samples}) == len(identities(draws))
    assert all(max(ages(draw, step)) <= shape["carry_over_max_age"] for step, draw in enumerate(draws, 1))


@pytest.mark.parametrize("change", [{"carry_over_groups": 0}, {"carry_over_groups": 1, "num_prompts_per_step": 1}])
def test_a_resume_with_other_settings_still_trains_on_the_unfinished_prompts(checked, change):
    shape = {"num_prompts_per_step": 3, "carry_over_groups": 7}
    first = Run(checked, max, **shape)
    draws = [first.step()]
    first.queue.abandon()
    draws += Run(checked, max, first.progress, **shape | change).steps()
    prompts = Counter(sample.prompt_id for draw in draws for sample in draw.samples[::2])
    assert set(prompts.values()) == {1} and len(prompts) == (13 if change["carry_over_groups"] else 12)
    assert draws[-1].unfinished == ()


@pytest.mark.slow
@settings(max_examples=15)
@given(shape=shapes(), choose=ORDERS, equal=st.sets(st.integers(0, 25), max_size=9))
def test_dynamic_sampling_replaces_each_dropped_group_and_accounts_for_all_that_start(checked, shape, choose, equal):
    run = Run(checked, choose, is_varied=lambda position: position not in equal, use_dynamic_sampling=True, **shape)
    draws = list(run.steps())
    assert sum(identities(draws).values()) == 2 * len(run.environment.started) == len(identities(draws))
    for step, draw in enumerate(draws, 1):
        reasons = Counter(sample.dropped for sample in draw.samples)
        assert max(ages(draw, step)) <= shape["carry_over_max_age"] and not draw.error
        if not draw.last or step == shape["max_num_steps"]:
            assert not reasons["surplus"]
        if reasons[None] or not draw.last:
            assert reasons[None] == run.recipe.grpo.samples_per_step
            replayed = select_groups([replace(sample, dropped=None) for sample in draw.samples], run.recipe.grpo)
            assert [sample.dropped for sample in replayed] == [sample.dropped for sample in draw.samples]


def test_dynamic_sampling_that_cannot_fill_a_step_says_so_with_every_group(checked):
    shape = {"num_prompts_per_step": 2, "carry_over_groups": 1, "dynamic_sampling_max_gen_batches": 1}
    draw = Run(checked, min, is_varied=lambda position: position == 0, use_dynamic_sampling=True, **shape).step()
    assert "found only 1 of 2 groups whose rewards differ, in 10 samples" in draw.error
    assert Counter(sample.dropped for sample in draw.samples) == {"zero_variance": 8, "incomplete_step": 2}


@pytest.mark.slow
@settings(max_examples=15)
@given(shape=shapes(), choose=ORDERS)
def test_skipped_prompts_leave_no_started_group_over(checked, shape, choose):
    streaks = {checked[0].prompts.at(position).id: 3 for position in range(0, PROMPTS, 2)}
    run = Run(checked, choose, streaks=streaks, skip_settled_prompts=True, **shape)
    draws = list(run.steps())
    assert {len(draw.samples) for draw in draws} == {run.recipe.grpo.samples_per_step}
    assert len(run.environment.started) == len(draws) * shape["num_prompts_per_step"]
    skipped = sum(draw.metrics["train/prompts/skipped"] for draw in draws)
    assert run.progress.position == len(run.environment.started) + skipped


def test_the_error_of_a_carried_group_ends_the_next_step(checked):
    run = Run(checked, min, num_prompts_per_step=2, carry_over_groups=1)
    run.step()
    run.environment.error = RunFailed("The generator is gone.")
    run.finish_one()
    with pytest.raises(RunFailed, match="is gone"):
        run.step()
    run.queue.abandon()


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ((), "needs loss_fn.use_importance_sampling_correction"),
        ((CORRECTED, "grpo.async_grpo.enabled=true"), "set only one"),
        ((CORRECTED, "grpo={use_dynamic_sampling: true, batch_multiplier: 2}"), "batch_multiplier must be 1 with"),
        ((CORRECTED, "grpo.carry_over_max_age=1"), r"\(9\) is more than the 8 groups"),
    ],
)
def test_what_cannot_work_is_refused(overrides, message):
    with pytest.raises(BadInput, match=message):
        smoke("grpo.carry_over_groups=9", *overrides)


def test_an_age_without_carried_groups_has_a_warning():
    assert "grpo.carry_over_max_age has no effect" in " ".join(smoke("grpo.carry_over_max_age=2").warnings())
