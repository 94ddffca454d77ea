"""NeMo Gym: its agents run the rollouts, and call back to Winnow for each of the policy's turns."""
