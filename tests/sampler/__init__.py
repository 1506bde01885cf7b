"""The LLM sampler."""
