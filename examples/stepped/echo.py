"""An environment with `reset` and `step`."""

import random


class Echo:
    """Asks for two digits, one after the other. Each that the model repeats earns half of the reward."""

    def reset(self, seed):
        self.digits = random.Random(seed).choices("0123456789", k=2)
        return f"Say {self.digits[0]}"

    def step(self, action):
        reward = 0.5 * action.endswith(self.digits.pop(0))
        if not self.digits:
            return None, reward, True
        return f"Say {self.digits[0]}", reward, False
