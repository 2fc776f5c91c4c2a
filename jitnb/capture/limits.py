"""How far capture goes before it cuts a graph or leaves code to Python."""

INLINING_DEPTH = 100  # frames
RECURSION_WITH_BREAKS = 4  # frames of one function, since each further one needs resume points of its own
CALLS_PER_TRACE = 100_000  # interpreted calls, attribute reads and the like,
CALLS_PER_OPERATOR = 500  # and so many more for each tensor operator that they lead to
ITEMS_READ = 5_000  # a call that needs all of a longer container runs natively
OBJECTS_SEARCHED = 200  # for a finalizer, among all that a dropped value holds
OPERATORS_PER_GRAPH = 20_000
DRAWS = 16  # from Python's `random`, in one segment

UNROLLED_OPERATORS = 2_000  # of one loop, over all its passes
UNROLLED_PASSES = 2_000
PASSES_ALWAYS_UNROLLED = 16
UNROLLED_LAYERS = 256  # a loop over this many modules is unrolled whatever it holds
OPERATORS_WORTH_A_SEGMENT = 6  # a long loop with fewer in each pass is faster in Python,
SECONDS_WORTH_A_SEGMENT = 100e-6  # unless a pass takes this long anyway

OPERATORS_LEFT_TO_A_LIBRARY = 12  # a library call that breaks after fewer runs natively as a whole
REPEATED_BLOCKS = 8  # so many modules of one class in a loop share their compiled code, if each does at least
MULTIPLICATIONS_WORTH_A_REGION = 50_000_000

LENGTHS_COMPILED = 3  # then a length, or a value that an operation needs exactly, is a break
FAILURES_OF_A_CHECK = 3  # then it leaves the graph, and is a break
SPLITS_PER_POINT = 4  # breaks that may be put in for guards that keep failing
SPLITS_WITHOUT_A_MODEL = 3  # a function that needs more is bookkeeping, and is left to Python
SEGMENTS_KEPT = 64  # at one resume point, those of earlier edits included
