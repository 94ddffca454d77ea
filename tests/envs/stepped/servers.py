"""Real OpenEnv servers, which run in the Python environment of `make openenv`. Each allows one session."""

import os

from fastmcp import FastMCP
from openenv.core.env_server import Action, Environment, Observation, State, create_app
from openenv.core.env_server.mcp_environment import MCPEnvironment
from openenv.core.env_server.mcp_types import CallToolAction, CallToolObservation


class Move(Action):
    row: int
    column: int


class Board(Observation):
    seed: int
    moves: int


class Grid(Environment):
    def reset(self, seed=None, **_):
        self.seed = seed
        self.moves = 0
        return Board(seed=seed, moves=0, metadata={"solution": "hidden"})

    def step(self, action, **_):
        if action.row == -1:
            raise RuntimeError("the game broke")
        if action.row == -2:
            os._exit(1)
        self.moves += 1
        return Board(seed=self.seed, moves=self.moves, reward=None if self.moves == 1 else True, done=self.moves > 1)

    @property
    def state(self):
        return State(step_count=self.moves)


class Adder(MCPEnvironment):
    def __init__(self):
        server = FastMCP("adder")

        @server.tool
        def add(amount: int) -> int:
            """Adds to the total."""
            self.total += amount
            return self.total

        self.total = 0
        super().__init__(server)

    def reset(self, **_):
        return Observation()

    async def step_async(self, action, **_):
        observation = await super().step_async(action)
        observation.done = self.total >= 5
        observation.reward = float(observation.done)
        return observation

    def _step_impl(self, action, **_):
        raise NotImplementedError

    @property
    def state(self):
        return State()


grid = create_app(Grid, Move, Board)
adder = create_app(Adder, CallToolAction, CallToolObservation)
