"""How `truelap run` gets into each Python process of a script."""
