"""The Prefect tasks. Each file at this level defines the tasks of one stage."""
