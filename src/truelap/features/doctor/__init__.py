"""`truelap doctor`: this machine, and a check of truelap's clocks on it."""
