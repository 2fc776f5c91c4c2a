"""Live values in, one trace out: a graph, guards, effects, and the frames at which it stopped."""
