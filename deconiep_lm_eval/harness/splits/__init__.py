"""Which items leaked or are set aside, and their paraphrases: what the split tasks are made from."""
