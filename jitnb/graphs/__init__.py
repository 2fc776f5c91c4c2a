"""The data that the stages pass to each other: fx graphs, the notes on their nodes, and their contracts."""
