import pytest

from rl_core.cluster.event_loop import EventLoop
from rl_core.cluster.jobs import Jobs
from rl_core.model import source
from rl_core.run.agreement import check_agreement
from rl_core.run.plan import plan_run
from rl_core.run.starting import open_engines
from tests.builders import smoke

SECRET = "policy.generation.vllm_kwargs.hf_token=made-up-token"


@pytest.mark.slow
def test_a_trainer_on_another_host_chooses_the_precision_of_both_engines(tmp_path, monkeypatch):
    """The flow pretends to have other hardware. With no launcher, the pool's job runs as a child on the real one."""
    real = source._fastest_precision()
    monkeypatch.setattr(source, "_fastest_precision", lambda: "float32" if real == "bfloat16" else "bfloat16")
    config = smoke("policy.precision=auto", "cluster.trainer_pool=elsewhere", SECRET)
    plan = plan_run(config)
    loop = EventLoop()
    jobs = Jobs(tmp_path / "exchange", tmp_path / "logs", config.cluster, loop.monitor)
    with open_engines(config, plan, loop, jobs, total_updates=1) as engines:
        assert plan.model.precision != real
        assert "made-up-token" not in (tmp_path / "exchange/spec.json").read_text()
        assert engines.for_training().info().precision == engines.plan.model.precision == real
        assert str(engines.generator.decoder.model.dtype) == f"torch.{real}"
        assert check_agreement(engines, config.policy.generation) < 1.1
