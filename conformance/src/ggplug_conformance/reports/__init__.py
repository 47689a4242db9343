"""A run's results, and the forms in which people and programs read them."""
