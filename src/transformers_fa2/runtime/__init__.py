"""Inference over a `FlashCache`: what a model may use, the runner of its steps, the fused decoder and CUDA graphs."""
