"""What a method is, and what every method works with."""
