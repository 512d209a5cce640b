"""What is read of an item, the evidence in it, and the gate. All of it is plain data, with no model."""
