"""How far capture goes before it cuts a graph or leaves code to Python. `policy.py` decides with these numbers."""

INLINING_DEPTH = 100  # frames
RECURSION_WITH_BREAKS = 4  # frames of one function, since each further one needs resume points of its own
CALLS_PER_TRACE = 100_000  # interpreted calls, attribute reads and the like,
CALLS_PER_OPERATOR = 500  # and so many more for each tensor operator that they lead to
ITEMS_READ = 5_000  # a call that needs all of a longer container runs natively
OBJECTS_SEARCHED = 200  # for a finalizer, among all that a dropped value holds
OPERATORS_PER_GRAPH = 20_000
OPERANDS = 64  # tensors from outside in one list. Each costs a millisecond to trace, and guards on every call
DRAWS = 16  # from Python's `random`, in one segment

UNROLLED_OPERATORS = 2_000  # of one loop, over all its passes
UNROLLED_PASSES = 2_000
PASSES_ALWAYS_UNROLLED = 16
UNROLLED_LAYERS = 256  # a loop over this many modules is unrolled whatever it holds
OPERATORS_WORTH_A_SEGMENT = 6  # a long loop with fewer in each pass is faster in Python

OPERATORS_LEFT_TO_A_LIBRARY = 12  # a library call that breaks after fewer runs natively as a whole,
OPERATORS_LEFT_AT_A_BOUNDARY = 2  # or after so few if the report will show no break, as for `backward()`

REPEATED_BLOCKS = 3  # so many modules of one class in a loop share their compiled code, if each does at least
MULTIPLICATIONS_WORTH_A_REGION = 150_000_000
MULTIPLICATIONS_PER_READ = 24  # that could be done in the time that a weight takes to come from memory
BYTES_POSTPONED = 8 << 20  # of regions' results, while their kernels wait (`running/postponing.py`)
DEEP_MODEL = 8  # blocks. One of so many adds little to the peak memory, and they share their code at any size,
TENSORS_OF_A_BLOCK = 6  # if each has so many parameters, and so is more than a layer or two
WEIGHTS_OF_A_LARGE_MODEL = 20_000_000  # which is not compiled for a prompt,
MULTIPLICATIONS_WORTH_A_COMPILE = 50_000_000_000  # unless that call alone takes seconds
WEIGHTS_OF_A_SLOW_LAYER = 100_000  # in half precision. Such a layer is compiled by itself during a prompt

ITEMS_FORESEEN = 16  # of a list that a loop walks, to see which sizes will vary
VALUES_OUTLINED = 1_000  # among a call's arguments, for the same purpose

FIRST_BUCKET_BYTES = 2**20  # of gradients, with which DDP starts to reduce. A smaller model stays one graph under it
BUCKETS_IN_A_PART = 2  # a module with more gradients than that, or than half the model's, has regions for its children
PARTS_IN_A_BUCKET = 8  # a child that would not fill this share of the first bucket stays in its caller's graph

LENGTHS_COMPILED = 3  # then a length, or a value that an operation needs exactly, is a break
FAILURES_OF_A_CHECK = 3  # then it leaves the graph, and is a break
SPLITS_PER_POINT = 4  # breaks that may be put in for guards that keep failing
SPLITS_WITHOUT_A_MODEL = 3  # a function that needs more is bookkeeping, and is left to Python
COMPILES_OVERTAKEN = 2  # by a finalizer or a thread that changes a guarded value. More are taken for our own bug
SEGMENTS_KEPT = 64  # at one resume point, those of earlier edits included

CHECKS_WORTH_A_SEAL = 60  # a segment with so many guards on things that seldom change gets seals (`running/seals.py`),
RUNS_BEFORE_SEALING = 32  # once it has run so often
FREE_SEALS, RUNS_PER_SEAL = 256, 256  # Making one takes as long as 20 runs of its guards, so further ones are rationed
SEALS_KEPT = 1_024  # for one segment

CALLS_BEFORE_REVIEW = 512  # stay compiled at a small loss, so that a small example still shows its kernels
CALLS_BEFORE_EARLY_REVIEW = 16  # and after twice as many, and so on. Those reviews act only if
EARLY_LOSS = 4_000  # so much has been lost, in the units of `COSTS`
PASSES_BEFORE_REVIEW = 2_000  # the same for a loop whose passes are segments
CALLS_BETWEEN_LOOKS = 4_096  # at most, for a change to a function that does not pay. A look takes about a millisecond
ELEMENTS_THAT_MATTER = 4_096  # a global tensor that grows past this is such a change

# In microseconds of one thread, for each thing that `policy.Work` counts. Only their ratios matter.
COSTS = {"segments": 2.0, "guards": 0.05, "native_calls": 8.0, "graphs": 2.0, "backward_graphs": 40.0}
SAVINGS = {"python_steps": 0.05, "operators": 2.0, "backward_operators": 6.0, "elements": 0.0005}
