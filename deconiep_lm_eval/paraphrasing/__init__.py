"""`paraphrase`, and the model that rewords questions for it."""
