"""One folder for each capability: its verb, analysis, result and view."""
