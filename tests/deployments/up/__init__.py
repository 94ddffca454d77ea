"""Real servers, real workers, and the commands that people type. These files share one `winnow up`."""
