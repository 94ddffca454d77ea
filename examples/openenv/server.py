"""An OpenEnv server. It runs in a Python environment that has `openenv`, and knows nothing of Winnow."""

import random

from openenv.core.env_server import Action, Environment, Observation, State, create_app


class Said(Action):
    text: str


class Request(Observation):
    text: str = ""


class Echo(Environment):
    """Asks for two digits, one after the other. Each that the model repeats earns half of the reward."""

    SUPPORTS_CONCURRENT_SESSIONS = True

    def reset(self, seed=None, episode_id=None, **kwargs):
        self.digits = random.Random(seed).choices("0123456789", k=2)
        return Request(text=f"Say {self.digits[0]}")

    def step(self, action, timeout_s=None, **kwargs):
        reward = 0.5 * action.text.endswith(self.digits.pop(0))
        if not self.digits:
            return Request(reward=reward, done=True)
        return Request(text=f"Say {self.digits[0]}", reward=reward)

    @property
    def state(self):
        return State()


app = create_app(Echo, Said, Request, max_concurrent_envs=32)
