"""Traces in, running code out: generated segments, the points that cache them, and what happens between them."""
