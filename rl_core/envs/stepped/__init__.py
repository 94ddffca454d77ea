"""Environments that are reset and then stepped. docs/agents.md has their contracts.

`environment` runs the episodes of every kind. `classes` reaches the user's classes, which `host` runs in a worker.
`openenv` plays on an OpenEnv server, through `sessions`, with the `actions` that its schema asks for.
"""
