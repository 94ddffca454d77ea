"""Prefect tasks, one file a stage, and the MLflow tracking that they feed."""
