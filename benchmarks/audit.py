"""Measures `winnow audit` on a synthetic run, and checks that it finds what was planted there."""

from benchmarks.measure import WINNOW, measure
from benchmarks.synthetic import PLANTED_PHRASE
from rl_core.store.folder import RunFolder


def measure_audit(run: RunFolder) -> dict[str, float]:
    measured = measure([WINNOW, "audit", run.path, "--json"], {})
    findings = measured.result["findings"]
    (behaviour,) = (finding for finding in findings if finding["kind"] == "behaviour")
    assert (behaviour["evidence"]["phrase"], behaviour["reward_part"]) == (PLANTED_PHRASE.strip(), "style")
    assert "overlong" in [finding["gate"] for finding in findings]
    return {"seconds": measured.seconds, "peak_gib": measured.peak_gib}
