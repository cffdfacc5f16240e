"""`truelap scale`: one script at several numbers of ranks."""
