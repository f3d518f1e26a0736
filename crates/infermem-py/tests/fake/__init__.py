"""vLLM's real engine core, with fake workers and clients around it."""
