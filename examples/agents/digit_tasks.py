"""A taskset for verifiers, in which the model repeats a digit."""

import verifiers.v1 as vf

__all__ = ["Digits"]


class DigitData(vf.TaskData):
    answer: str


class DigitTask(vf.Task[DigitData]):
    @vf.reward
    async def correct(self, trace: vf.Trace) -> float:
        return float(trace.last_reply.endswith(self.data.answer))


class Digits(vf.Taskset[DigitTask]):
    def load(self):
        for verb in ("Say", "Type", "Echo", "Write"):
            for digit in "0123456789":
                yield DigitTask(DigitData(prompt=f"{verb} {digit}", answer=digit), self.config.task)
