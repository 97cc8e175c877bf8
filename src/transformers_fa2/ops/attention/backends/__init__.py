"""The implementations of attention, one a file. `choice` picks among those that run inside the custom op."""
