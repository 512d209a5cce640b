"""Models on hf, vLLM and servers behind one interface, and the cache of their scores."""
