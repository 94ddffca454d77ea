"""Delivers runs to MLflow, and looks them up there."""
