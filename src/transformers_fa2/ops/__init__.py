"""One module for each operation: its torch reference, the choice of back end, and its custom op."""
