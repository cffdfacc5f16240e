"""`watch` and `truelap run`: where a training step's time goes."""
