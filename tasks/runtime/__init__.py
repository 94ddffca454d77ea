"""What the tasks need from Prefect: hosts, work pools, logging and the life cycle of a run."""
