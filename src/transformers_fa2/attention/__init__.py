"""The attention function that serves every architecture, and the description of a batch that it works from."""
