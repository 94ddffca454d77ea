"""From users' files to the prompts of each step."""
