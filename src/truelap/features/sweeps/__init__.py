"""`sweep`: times over a range of sizes or settings."""
