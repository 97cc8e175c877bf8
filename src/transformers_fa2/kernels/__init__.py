"""Triton kernels and their launchers. Its modules need Triton, so `ops` imports them on first use."""
