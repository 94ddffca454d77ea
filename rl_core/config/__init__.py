"""Recipes: strict models, and how they are loaded."""
