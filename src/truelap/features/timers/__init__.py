"""`methods`: what each common way of timing reads."""
