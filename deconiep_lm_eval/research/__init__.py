"""The paper's experiments. An audit imports none of them."""
