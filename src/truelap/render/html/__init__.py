"""Reports as a page that needs no script and no network, and for notebooks."""
