"""Questions about stored runs. Only `retrain` needs a model; the rest read the ledger a step at a time."""
