"""Traces code from its live values, which gives a graph, guards, effects, and the frames at which it stopped."""
