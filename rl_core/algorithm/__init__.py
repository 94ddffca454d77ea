"""Gates, rewards, advantages and loss, as pure functions. Training, replay and preflight all call these."""
