"""`verify`: whether a result is right on every device."""
