"""Finds a minimum cut of a weighted graph, by Dinic's algorithm without recursion."""

from __future__ import annotations

from collections import deque

SOURCE, SINK = 0, 1


def sink_side(vertex_count: int, edges: list[tuple[int, int, float]]) -> set[int]:
    """Of all minimum cuts, the one nearest the sink. Edges are (from, to, capacity), and some cut must be finite."""
    # Edge `e` and its reverse `e ^ 1` lie side by side.
    heads: list[int] = []
    room: list[float] = []
    leaving: list[list[int]] = [[] for _ in range(vertex_count)]
    for tail, head, capacity in edges:
        leaving[tail].append(len(heads))
        leaving[head].append(len(heads) + 1)
        heads += (head, tail)
        room += (capacity, 0)

    while True:
        distance = {SINK: 0}
        queue = deque([SINK])
        while queue:
            vertex = queue.popleft()
            for edge in leaving[vertex]:
                if room[edge ^ 1] > 0 and heads[edge] not in distance:
                    distance[heads[edge]] = distance[vertex] + 1
                    queue.append(heads[edge])
        if SOURCE not in distance:
            return set(distance)

        # Fill every path that goes downhill to the sink.
        untried = [list(out) for out in leaving]
        path: list[int] = []
        while path or untried[SOURCE]:
            vertex = heads[path[-1]] if path else SOURCE
            if vertex == SINK:
                flow = min(room[edge] for edge in path)
                for edge in path:
                    room[edge] -= flow
                    room[edge ^ 1] += flow
                path.clear()
            elif not untried[vertex]:
                untried[heads[path.pop() ^ 1]].pop()
            elif room[edge := untried[vertex][-1]] > 0 and _is_downhill(distance, vertex, heads[edge]):
                path.append(edge)
            else:
                untried[vertex].pop()


def _is_downhill(distance: dict[int, int], tail: int, head: int) -> bool:
    # From the source any first step will do, which lets one round serve paths of every length.
    return head != SOURCE and head in distance and (tail == SOURCE or distance[head] < distance[tail])
