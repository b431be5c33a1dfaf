"""A window's arithmetic. The same code runs eagerly and is traced."""
