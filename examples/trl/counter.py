"""An environment and a reward function as TRL's `environment_factory` and `reward_funcs` take them."""


class Counter:
    def reset(self, goal, **columns):
        self.goal = goal
        self.total = 0
        return f" {goal}"

    def add(self, amount: int) -> int:
        """Adds to the total.

        Args:
            amount: How much to add.
        """
        self.total += amount
        return self.total

    def get_reward(self):
        return float(self.total == self.goal)


def names_the_goal(completions, environments, **columns):
    replies = [completion[-1]["content"] for completion in completions]
    return [float(str(counter.goal) in reply) for reply, counter in zip(replies, environments, strict=True)]
