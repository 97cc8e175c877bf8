"""The fast path over a `FlashCache`: prefill in chunks, fused layers, and the captured decode step."""

from .graphs import DecodeGraphs, graphs_of
from .route import Route, choose_route
from .runner import Runner

__all__ = ["DecodeGraphs", "Route", "Runner", "choose_route", "graphs_of"]
