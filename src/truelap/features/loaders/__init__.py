"""Data loaders: trying out their settings, and copying their batches ahead."""
