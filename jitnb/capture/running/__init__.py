"""Turns traces into running code: generated segments, the points that cache them, and what happens between them."""
