"""The kernels that exist for FP8 alone. The streamed linear layers and the append to a cache take it as an option."""

LARGEST = 448.0  # in e4m3
LEAST_SCALE = 2.0**-60
# The FP8 tensor cores keep fewer bits of a sum than fp32. Up to this many terms that stays within bf16's rounding, and
# longer sums are carried over into fp32 as they go.
FAST_SUM_INPUTS = 8192
