"""The processes in which rewards, tools and gates run, and the calls to them."""
