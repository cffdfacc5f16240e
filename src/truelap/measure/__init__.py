"""The passes that time one callable. They reach devices only through backends, and never print."""
