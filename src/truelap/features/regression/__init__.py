"""`truelap diff`: the regression gate."""
