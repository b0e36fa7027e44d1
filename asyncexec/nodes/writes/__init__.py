"""The nodes of a statement that writes or locks rows. Only the planner makes them."""
