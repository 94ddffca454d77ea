"""Delivers runs to MLflow, W&B and TensorBoard, and looks them up in MLflow."""
