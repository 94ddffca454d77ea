"""Judges the run of a rehearsal, and exports it."""

import tempfile
from collections import Counter
from pathlib import Path

from rl_core.config.recipe import Recipe
from rl_core.errors import RunFailed
from rl_core.run.export import export_run
from rl_core.run.rehearsal.findings import Rehearsal
from rl_core.store.folder import RunFolder
from rl_core.system.machine import home

_NOT_PROVED_ON_ROLLOUTS = (
    "What the real model learns: the twin has random weights, and trains on random rewards.",
    "The real weights, bfloat16, FP8, CUDA's kernels, vLLM and the weight sync to it.",
)
_NOT_PROVED_ON_STORED_SAMPLES = (
    "What the real model learns: the twin has random weights.",
    "The real weights, bfloat16 and CUDA's kernels.",
)
_NEVER_PROVED = "The launcher, the work pools, the network, the cluster's disks and the MLflow server."


def check_rollouts(run: RunFolder) -> None:
    """Fails if any rollout of the twin's failed. The real model will write replies that make no sense too."""
    for ledger in (run.ledger, run.validation):
        for step in ledger.steps():
            rows = ledger.table(step, ["prompt_id", "failure"]).to_pylist()
            if failed := [row for row in rows if row["failure"]]:
                first = failed[0]
                raise RunFailed(
                    f"{len(failed)} of {len(rows)} rollouts failed. On {first['prompt_id']}: {first['failure']}"
                )


def gates_that_left_nothing(run: RunFolder, step: int, recipe: Recipe) -> list[str]:
    """Returns the overrides that turn off the gates of the user's that masked a step whole, if they did."""
    reasons = run.ledger.table(step, ["reasons"])["reasons"].to_pylist() if step in run.ledger.steps() else []
    if run.journal.series().get("train/grad_norm", {}).get(step):
        return []
    fired = Counter(reason for own in reasons for reason in own)
    course = recipe.course
    overrides = [f"{course.key}.gates.{name}.enabled=false" for name in course.gates if fired[name]]
    return [*overrides, "env.should_mask_flagged_samples=false"] if fired["env_flag"] else overrides


def conclude(run: RunFolder, recipe: Recipe, found: Rehearsal) -> None:
    """Checks that both steps had a gradient, exports the last, and completes the findings."""
    from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText  # This import takes seconds.

    norms = run.journal.series().get("train/grad_norm", {})
    for step, layout in enumerate(found.layouts, start=1):
        if not norms.get(step, 0) > 0:
            raise RunFailed(f"Step {step} had no gradient. `winnow explain {run.path.name}` says why.")
        described = ", ".join(f"{kind}={size}" for kind, size in layout.items()) or "one rank"
        found.proved.append(
            f"Step {step} trained the twin with {described}, with a gradient of norm {norms[step]:.3g}."
        )
    with tempfile.TemporaryDirectory(dir=home()) as scratch:
        export_run(run, Path(scratch, "model"), step=len(found.layouts))
        has_tower = getattr(AutoConfig.from_pretrained(Path(scratch, "model")), "vision_config", None) is not None
        (AutoModelForImageTextToText if has_tower else AutoModelForCausalLM).from_pretrained(Path(scratch, "model"))
        if recipe.policy.megatron_cfg.peft.enabled:
            export_run(run, Path(scratch, "adapter"), adapter=True)
    found.proved.append("A checkpoint was saved, resumed and exported, and transformers loaded the export.")
    if run.validation.steps():
        found.proved.append("Validation ran after each step.")
    else:
        found.not_proved.append("Validation, for which the recipe has no data.")
    if any(section.calls_tools for section in recipe.env_sections):
        found.not_proved.append("The tools' own code, because a random model calls none.")
    found.not_proved += _NOT_PROVED_ON_ROLLOUTS if recipe.generates else _NOT_PROVED_ON_STORED_SAMPLES
    found.not_proved.append(_NEVER_PROVED)
    found.warnings = list(dict.fromkeys(found.warnings))
    found.run_dir = run.path
