"""The flow that measures a model's accuracy, or compares two models, with no trainer."""

from prefect import flow

from rl_core.analysis.accuracy import paired_test
from rl_core.config.loading import recipe_label
from rl_core.errors import RunFailed
from rl_core.run.evaluation import evaluation_recipe
from rl_core.store.evaluation import Evaluation
from rl_core.store.folder import new_id
from tasks.evaluation import evaluate_model, find_candidates, publish_evaluation
from tasks.runtime.host import prepare_host


@flow(name="eval", persist_result=False)
def evaluate(
    recipe: str,
    model: str | None = None,
    second_model: str | None = None,
    samples: int | None = None,
    step: int | str | None = None,
    overrides: list[str] | None = None,
    second_step: int | str | None = None,
) -> Evaluation:
    """Evaluates a model on a recipe's validation prompts.

    Args:
        recipe: The recipe that gives the prompts, the rewards and the sampling settings.
        model: A run, a hub name or a folder. The default is the recipe's own model.
        second_model: Another model, to compare with the first on the same prompts.
        samples: The number of samples for each prompt. The default is `grpo.val_num_generations_per_prompt`.
        step: The checkpoint to take from a run, as a number or `best`. The default is its last weights.
        overrides: Settings such as `data.validation=test.jsonl`.
        second_step: The checkpoint of `second_model`, if it is another than `step`.
    """
    prepare_host()
    candidates = find_candidates(model, step, second_model, second_step)
    settings = evaluation_recipe(recipe, overrides or [], samples, candidates)
    evaluation = Evaluation(id=f"eval-{new_id()}", recipe=recipe_label(recipe))
    replies = []
    for number, candidate in enumerate(candidates, start=1):
        result, own_replies = evaluate_model(settings, candidate, evaluation.folder / f"model-{number}")
        evaluation.models.append(result)
        evaluation.save()
        replies.append(own_replies)
        if result.failed == result.samples:
            raise RunFailed(f"No sample of {result.model} has a reward: {own_replies[0].failure or 'none is finite'}")
    if len(candidates) == 2:
        evaluation.comparison = paired_test(replies[0], replies[1], settings.grpo.val_num_generations_per_prompt)
    publish_evaluation(evaluation, settings.logger.mlflow)
    return evaluation
