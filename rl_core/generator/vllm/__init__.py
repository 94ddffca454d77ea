"""vLLM as the generator: its servers, their client, and the checksums that verify a weight sync."""
