"""A taskset for verifiers, with a tool and weighted rewards. It runs in verifiers' interpreter."""

import verifiers.v1 as vf

__all__ = ["Secrets"]


class Safe(vf.Toolset[vf.SharedToolsetConfig]):
    TOOL_PREFIX = None

    @vf.tool
    async def look(self) -> str:
        """Shows the secret."""
        return "The secret is 7."


class SecretTask(vf.Task[vf.TaskData]):
    @vf.reward(weight=2.0)
    async def correct(self, trace: vf.Trace) -> float:
        if trace.last_reply == "break":
            raise ValueError("the grader cannot read this")
        return float(trace.last_reply == "7")

    @vf.reward(weight=0.5)
    async def polite(self) -> float:
        return 1.0

    @vf.metric
    async def turns(self, trace: vf.Trace) -> float:
        return float(trace.num_turns)


class Secrets(vf.Taskset[SecretTask]):
    INFINITE = True

    def load(self):
        while True:
            yield SecretTask(vf.TaskData(prompt="What is the secret?"), self.config.task)

    @classmethod
    def toolsets(cls, config):
        return [Safe(vf.SharedToolsetConfig())]


if __name__ == "__main__":
    Safe.run()
