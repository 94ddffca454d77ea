"""What a run keeps: its folder, its ledger, its metrics and its checkpoints. docs/run-folder.md has the format."""
