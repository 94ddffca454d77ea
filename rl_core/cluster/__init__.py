"""Where a run's processes go, and how they are started, watched and stopped."""
