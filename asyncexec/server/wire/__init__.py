"""Values and their types, as a client sends and expects them."""
