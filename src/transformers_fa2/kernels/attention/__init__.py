"""Attention kernels: portable ones in Triton, one that decodes over pages, and warp-specialised ones for Hopper."""
