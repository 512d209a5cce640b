"""Any model on a benchmark, item by item: its requests, its readings and its grades."""
