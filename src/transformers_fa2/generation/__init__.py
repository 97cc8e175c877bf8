"""The fast path over a `FlashCache`: prefill in chunks, fused layers, and the captured decode step."""

from .graphs import DecodeGraphs, graphs_of
from .route import Route, choose_route
from .runner import Session, run_batch, run_decode_step

__all__ = ["DecodeGraphs", "Route", "Session", "choose_route", "graphs_of", "run_batch", "run_decode_step"]
