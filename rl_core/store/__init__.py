"""What a run keeps: its folder, its ledger, its metrics and its checkpoints. docs/architecture.md has the format."""
