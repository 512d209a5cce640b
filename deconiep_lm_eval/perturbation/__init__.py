"""The generator, its saved form, and adding δ to a model's embeddings."""
