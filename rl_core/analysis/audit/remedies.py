"""Chooses the command that tries a change to a reward on a run's stored samples."""

from rl_core.analysis.audit.answers import grader_for, is_exact
from rl_core.analysis.audit.finding import Example
from rl_core.analysis.audit.subject import SHAPING, Part, Subject


def remedy_for(subject: Subject, part: Part, example: Example) -> tuple[str, str]:
    """Returns advice about a part that pays for the wrong thing, as the end of a sentence, and its command."""
    if part.name == SHAPING:
        command = subject.command("replay", "grpo.reward_shaping.enabled=false")
        return "soften the penalty. See how the advantages change without it:", command
    if part.key and not part.is_whole and subject.recipe.grpo.adv_estimator.reward_weights is None:
        command = subject.command("replay", f"{part.key}.weight=0")
        return f"mend `{part.name}` or lower its weight. See how the advantages change without it:", command
    return regrading(subject, part, example)


def regrading(subject: Subject, part: Part, example: Example) -> tuple[str, str]:
    """Returns advice to mend a part's code, as the end of a sentence, and its command."""
    if not (part.key and part.function):
        command = subject.command("explain", "--sample", example.id)
        return "mend the environment's reward. Start with the first example, in full:", command
    if is_exact(example.reference):
        grader = grader_for(example.reference)
        command = subject.command("replay", "--regrade", f"{part.key}.function={grader}")
        return (
            f"mend the reward. Grade the stored replies again, with the built-in `{grader}` or your own code:",
            command,
        )
    command = subject.command("replay", "--regrade", f"{part.key}.function={part.function}")
    return "mend the reward's code. Then grade the stored replies again with it:", command
