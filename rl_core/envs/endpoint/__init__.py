"""Serves the policy to agents over HTTP, and records their conversations token for token."""
