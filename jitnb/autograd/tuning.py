"""The numbers that steer this stage's choices. They affect time and memory, and never a result."""

# The price of recomputing an operator: how many saved bytes it is worth, for each byte that it touches.
POINTWISE_PRICE = 1 / 16  # it fuses into the kernel that reads it, and so costs only arithmetic
REDUCTION_PRICE = 1 / 4  # reductions, norms and joins fuse too, but may take one more pass over memory
LIBRARY_PRICE = 64.0  # anything else, such as a matrix product. These are recomputed only under a memory budget.

# A memory budget is met by scaling those prices by a power of 2, which is found by bisection.
LOWEST_PRICE_EXPONENT = -40.0  # here recomputing any real tensor costs less than saving a few bytes
BUDGET_SEARCH_STEPS = 12  # each solves one minimum cut, and together they find the scale to within 1%

# A backward with `create_graph=True` runs the forward again eagerly, which makes the compiled forward a waste.
REPLAYS_BEFORE_EAGER = 3  # after this many such calls in a row, the forward runs eagerly from the start
CALLS_PER_RETRY = 64  # one call in this many still runs compiled, to notice when the pattern ends
