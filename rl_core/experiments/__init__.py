"""Statistics and checks that span several runs."""
