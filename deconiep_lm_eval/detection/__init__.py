"""Per-item signs of memorisation, and the gate that acts on them."""
