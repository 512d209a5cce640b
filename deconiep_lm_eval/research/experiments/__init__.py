"""Methods side by side: `compare` on one simulation, and `study` on a grid of them."""
