"""Items from tasks and files, splits and paraphrases."""
