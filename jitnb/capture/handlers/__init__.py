"""What each callable does during a trace.

`table` maps a callable to its handler, and `calls` looks it up. Take `len(xs) * x`, for an outside list `xs`:

    len(xs)    `operators` calls `list.__len__`, whose handler in `sequences` gives a number read from `xs`
    ... * x    `operators` sees a tensor, and `tensors` has the recorder add a multiplication to the graph

A module imports only those below it. To reach one above, it makes a traced call, with `t.call` or `t.invoke`.
"""
