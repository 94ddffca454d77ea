"""The models that only score beside the policy: a teacher, and a reference that the recipe names."""
