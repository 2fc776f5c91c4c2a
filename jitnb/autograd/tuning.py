"""The numbers that steer this stage's choices. They affect time and memory, and never a result."""

# The price of recomputing an operator: how many saved bytes it is worth, for each byte that it touches.
POINTWISE_PRICE = 1 / 16  # it fuses into the kernel that reads it, and so costs only arithmetic
REDUCTION_PRICE = 1 / 4  # reductions, norms and joins fuse too, but may take one more pass over memory
LIBRARY_PRICE = 64.0  # anything else, such as a matrix product. These are recomputed only under a memory budget.

# A memory budget is met by scaling those prices by a power of 2, which is found by bisection.
LOWEST_PRICE_EXPONENT = -40.0  # here recomputing any real tensor costs less than saving a few bytes
BUDGET_SEARCH_STEPS = 12  # each solves one minimum cut, and together they find the scale to within 1%

SLACK_OF_A_WHOLE_STEP = 1 << 20  # bytes above eager's peak, with which a small model's backward is a single launch

# A backward pass other than the ordinary one, as with `create_graph=True`, is compiled for the sizes at hand.
SIZES_OF_PASS = 4  # for this many sizes. It is still traced for others, but runs operator by operator.
KINDS_OF_PASS = 8  # likewise for the passes of one node, which differ in the gradients that arrive and that are wanted
CALLS_PER_MISS = 32  # tracing a pass for one use wastes at least what this many compiled calls gain
DEBT_BEFORE_EAGER = 80  # so after three such passes in quick succession, the forward runs eagerly
CALLS_PER_RETRY = 256  # then one call in this many still runs compiled, to notice when the pattern ends
PATHS_REMEMBERED = 256  # answers to which of eager's nodes a pass would run, for a few kinds of pass in each graph
