"""Drawing reports as text, Markdown, HTML and pictures. Nothing here knows a kind of result."""
