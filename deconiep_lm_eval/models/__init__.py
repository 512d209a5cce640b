"""Loading models, the engines that read them, and the store of their scores."""
