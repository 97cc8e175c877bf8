"""The modules that stand in for a family's stock attention, norms and MLPs, and the spec that ties them together."""
