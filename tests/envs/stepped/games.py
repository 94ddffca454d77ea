"""Environments as users write them."""

import random
import subprocess
from pathlib import Path


class Guess:
    """It finds its secret with the global generator, as many environments do."""

    def reset(self, row):
        self.secret = random.randrange(10**9)
        self.level = row["level"]
        return {"secret": self.secret} if self.level != "huge" else "x" * 5000, {}

    async def step(self, action):
        match action:
            case "raise":
                raise RuntimeError("the game broke")
            case "shapeless":
                return "only an observation"
            case "flood":
                return "x" * 5000, 0.25, False
            case "stop":
                return None, 1, False, True, {"correct": True, "level": self.level}
        return f"not {action}", 0.25, False, {}


class Shell:
    """It starts a program that it never ends, and reads its first action only at its second step."""

    def reset(self, folder):
        self.actions = []
        Path(folder, str(subprocess.Popen(["sleep", "1000"], start_new_session=True).pid)).touch()

    def step(self, action):
        self.actions.append(action)
        return ("Go on", 0, False) if len(self.actions) == 1 else (None, int(self.actions[0]), True)


class Broken:
    def reset(self, missing_column): ...

    def step(self, action): ...


class Lamp:
    """A class for TRL whose tool is called `step`."""

    def reset(self, **row):
        self.presses = 0
        return [{"type": "text", "text": f" at {row['level']}"}]

    def step(self, times: int) -> str:
        """Presses the switch."""
        if times < 0:
            raise ValueError("too few")
        self.presses += times
        return f"{self.presses} presses"


class ScoredLamp(Lamp):
    async def get_reward(self):
        return self.presses


def reads_the_instance(environments, completions, level, log_extra, **_):
    log_extra("roles", [" ".join(message["role"] for message in completion) for completion in completions])
    return [float(isinstance(lamp, Lamp) and lamp.presses == 2 and level == ["easy"]) for lamp in environments]
