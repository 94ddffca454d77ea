"""Finds the prompts that cost tokens and never had an advantage. This is a count, and needs no test."""

from collections.abc import Iterator

import numpy as np

from rl_core.analysis.audit.finding import Finding
from rl_core.analysis.audit.subject import Subject, latest_of_each
from rl_core.analysis.audit.wording import counted, listed, percent

_LEAST_SHARE = 0.01
_LISTING = (
    "SELECT prompt_id, sum(length) AS tokens, avg(reward) AS reward FROM samples GROUP BY prompt_id "
    "HAVING NOT bool_or(list_max(advantages) > 0 OR list_min(advantages) < 0 "
    "OR dropped IS NOT DISTINCT FROM 'surplus') ORDER BY tokens DESC"
)


def find_waste(subject: Subject) -> Iterator[Finding]:
    facts = subject.facts
    prompts = facts.prompt.codes
    tokens = np.bincount(prompts, facts.length)
    is_wasted = (np.bincount(prompts, facts.has_advantage | facts.surplus) == 0) & (tokens > 0)
    wasted_tokens = int(tokens[is_wasted].sum())
    if not wasted_tokens or wasted_tokens < _LEAST_SHARE * tokens.sum():
        return
    scored = np.bincount(prompts, facts.is_scored)
    correct = np.bincount(prompts, facts.correct & facts.is_scored)
    causes = {
        "always right": is_wasted & (scored > 0) & (correct == scored),
        "never right": is_wasted & (scored > 0) & (correct == 0),
        "paid alike whether right or not": is_wasted & (correct > 0) & (correct < scored),
        "never scored": is_wasted & (scored == 0),
    }
    counts = {cause: int(flags.sum()) for cause, flags in causes.items() if flags.any()}
    _, firsts = np.unique(facts.group, return_index=True)
    later_draws = int((np.bincount(prompts[firsts]) - 1)[is_wasted].sum())
    share = float(wasted_tokens / tokens.sum())
    wasted = np.flatnonzero(is_wasted)
    by_cause = listed([f"{cause} on {count:,}" for cause, count in counts.items()])
    sentences = [
        f"No reply to {len(wasted):,} of the {counted(len(tokens), 'prompt')} ever had an advantage, so their "
        f"{counted(wasted_tokens, 'token')} taught nothing.",
        f"By the run's own grading, the policy was {by_cause}.",
    ]
    if later_draws and not subject.recipe.grpo.skip_settled_prompts:
        sentences.append(f"They were drawn {counted(later_draws, 'more time')} after their first group.")
        advice = "Have the next run draw such prompts less often:"
        command = subject.command_to_train("grpo.skip_settled_prompts=true")
    else:
        advice = "Leave out of the data those that are too easy or too hard. This lists them:"
        command = subject.command("query", _LISTING)
    chosen = [(cause, latest_of_each(np.flatnonzero(causes[cause][prompts]), prompts, 1)[0]) for cause in counts]
    yield Finding(
        kind="wasted",
        title=f"{percent(share)} of the generated tokens went to prompts that never had an advantage",
        text=" ".join(sentences),
        advice=advice,
        command=command,
        share=float(is_wasted[prompts].mean()),
        p_value=None,
        evidence={"tokens": wasted_tokens, "share_of_tokens": share, "prompts": counts, "later_draws": later_draws},
        examples=subject.examples(chosen),
        prompt_ids=[facts.prompt.names[prompt] for prompt in wasted[np.argsort(-tokens[wasted], kind="stable")]],
    )
