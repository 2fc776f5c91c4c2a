"""The numbers that steer the CPU back end, each with its reason. They affect speed, and the order in which sums round.

Costs are in instructions, of which a core executes about eight in a nanosecond. The *size* of a kernel is the cost of
its loop body. docs/internals/routines.md says on which processors the block sizes were measured.
"""

# The cost model (`costs.py`, `schedule.py`)

INSTRUCTIONS = {  # of each primitive that takes more than one
    **{"maximum": 2, "minimum": 2, "div": 5, "sqrt": 8, "truncdiv": 12, "rem": 14, "fmod": 18},
    **{"exp": 14, "expm1": 20, "tanh": 24, "erf": 34, "log": 32, "log1p": 34, "pow": 180},
    **{"sin": 26, "cos": 26, "atan2": 34},
}
PLAIN_ACCESS = 2  # a load or store of consecutive elements
SHUFFLED_LOAD, SHUFFLED_STORE = 3, 6  # for each of the vectors that a small stride spreads over
REPEATING_ACCESS = 8  # one load and a fixed shuffle, as in upsampling
GATHERED_LANE, STRIDED_LANE, SCATTERED_LANE = 3, 4, 10  # for each lane; a long stride touches a new cache line in each
MASKED_STORE = 40  # of a row's tail, without AVX-512, if its length is not known
LOOP_TURN, LOOP_START = 2, 6
FOLD, AWAITED_FOLD = 14, 30  # combining the lanes of a result; the latter if the next pass waits for it
TRANSPOSING = 20  # one vector of a tile
THROUGH_MEMORY = 20  # writing a vector that will have left the nearest caches when it is read

# Vectors that fill several registers, so that dependent instructions overlap

MOST_LANES = 64  # a mask is made from one word
MOST_MASKED_LANES = 32  # without AVX-512, LLVM takes a wider mask apart lane by lane
WIDE_BELOW = 200  # size; a larger body has enough independent work, and widening it would only slow compiling
POINTWISE_WIDE_ABOVE = 20  # size; a smaller body waits for memory, not for arithmetic
POINTWISE_WIDEST_BELOW, REDUCTION_WIDEST_BELOW = 80, 30  # sizes that get four registers instead of two
POINTWISE_WIDEST_FROM = 800_000  # total cost, from which four copies of the body repay compiling them
WASTED_LANES, WASTED_COLUMNS = 16, 4  # widening may leave one lane in so many idle; the latter in a bare sum of columns
MASKED_ABOVE = 24  # size; making a mask on every turn would slow a smaller body

# Loops

UNROLLED_EXTENT, UNROLLED_COPIES, UNROLLED_SIZE = 4, 16, 1500  # limits that keep compiling quick
LONGEST_OPTIMISED_DRIVER = 100  # lines; a longer one compiles three times as fast if LLVM does not optimise it
WORTH_SHARING_WORK = 8  # cost of the work that the copies of an unrolled body have in common
MANY_ROWS = 1024  # from so many, unrolling a short row repays compiling it
CACHED_INNER_POINTS = 32  # loops inside the vector axis with so few points keep their data in the cache
SHORTEST_STRETCH = 6  # elements between two wraps of a remainder, below which cutting the loop there does not pay
STRETCHED_SIZE = 200  # the size times the stretches between a row's edges, up to which each gets a loop without masks
WORTH_SKIPPING = 12  # cost of an arm of `where`, from which a branch around it pays
LARGEST_ARM = 500  # values; searching a larger arm would slow compiling
WORTH_KEEPING = 6  # cost of a value, from which a later pass reads it back instead of computing it again
KEPT_BYTES = 256 << 10  # of those values, so that they stay in the L2 cache
PREFETCHED_ROWS, PREFETCHED_SHARE = 16, 8  # prefetch if so many rows fit L2, and the data exceeds this part of it
WORTH_PREFETCHING = 6  # size; in a smaller body a prefetch would be a large part of the work
COLUMNS_AHEAD = 48  # how far to prefetch along each of many rows that are read side by side

# Steps that LLVM does not optimise (`effort.py`)

UNOPTIMISED_SHARE = 0.012  # of a program's cost. Such code takes two or three times as long
STEP_START = 200  # the cost of a step that does nothing
GROWTH = 32  # the share must stay small when every symbolic size is so many times larger
BYTES_PER_INSTRUCTION = 8  # that a routine reads from the outer caches

# Threads

THREADS_PAY_FROM = 40_000  # total cost; waking the threads takes a few microseconds
ENOUGH_ITEMS, ITEMS_PER_THREAD = 64, 8  # for the threads to share evenly: at least so many of each
WORTH_SHARING_ROW = 512  # elements of a scatter's row; every piece of a row goes through all the indices
CROWD, MOST_SHARES = 8, 32  # a chunk of a scatter must add so many elements for each total that it clears and sums
FEW_RESULTS = 8  # a reduction with fewer leaves threads idle unless it is split into chunks
FEW_LONG_RESULTS, LONG_RESULT = 32, 1024  # the same for one pass of so many turns, which costs little to split
SPLIT_FROM, SPLIT_PASSES_FROM = 128, 1024  # turns of a reduction; several passes cost more to split, so the latter
CHUNK_TURNS, MOST_CHUNKS = 32, 64  # each chunk leaves a partial result that must be stored and combined
LONG_CHUNK = 256  # turns; while chunks stay so long, there may be more, so that each fits the L2 cache
CUT_AXIS_TURNS = 8  # an axis with fewer gives too few chunks

# All routines

THREADED_WORK = 1 << 18  # multiply-adds, below which waking threads and sending them the operands does not pay
THREADED_COPY = 1 << 14  # the same, in elements moved
THREADED_RANKING = 1 << 11  # the same, in elements sorted
TRANSPOSED_ROWS = 64  # of the target at a time, whose lines then stay in the L1 cache until they are full
PIXEL_OVERHEAD, SCORE_OVERHEAD = 16, 8  # copying a convolution's input, and a softmax, counted as multiply-adds

# Matmul

CHUNK_ROWS = 48  # eight tall tiles, which are finished together and then handed to the epilogue
LONG_CALLS = 1 << 14  # elements of `right`, from which the driver takes next to none of the time
FEW_ROWS = 8  # so few that the time goes to reading `right`, and a copy of it would double that
STREAMS = 6  # rows that are read side by side, which the processor then fetches ahead by itself
STREAMED_ROWS = 24  # with up to so many, reading a large `right` in long streams outweighs the speed of tiles
STREAM_LEAD = 256  # bytes by which a prefetch runs ahead in a stream, which carries it over the ends of pages
# Fetching an element of `right` costs as much as multiplying it by so many rows; of `left`, by so many columns. That
# is dearer, since the step before has usually left its rows in the caches of different cores.
RIGHT_COST, LEFT_COST = 12, 40
SCRATCH_SHARE = 16  # the operands and the result are so many times larger than the packed blocks
CLASHING_STRIDE = 2048  # in bytes; lines a multiple of this apart compete for a few sets of each cache
SHALLOW, MEDIUM, DEEP = 128, 256, 512  # depths of a block: deeper ones store `out` less often, but take more cache
TALLEST_BAND = 16 * CHUNK_ROWS  # of a task whose result is in working memory; each packs `right` again
IN_PLACE_ROWS = 4 * CHUNK_ROWS  # with more rows, packing `right` repays its cost
SWAPPED_RATIO, NARROW_SWAPPED_RATIO = (
    24,
    6,
)  # columns for each row, from which transposing `left` and `out` costs little
WIDENED_ROWS = 32  # with more, a widened copy of a half-precision `right` beats widening it for each pair of rows
SWAPPED_COLUMNS = 192  # in one task: enough for long streams, and few enough to transpose the result in cache
DOTS_ROWS, DOTS_RATIO = 4, 8  # dot products win with so few rows, or with so much depth for each row
DOTS_BYTES = 2 << 20  # of `right` in one task: long streams, since each starts slowly
STREAMED_COLUMNS = 4096  # in one task, so that a row of the result stays in the L1 cache
SHALLOWEST_SHARE = 64  # of the depth, for one thread; each share has sums of its own to clear and add

# Convolution and attention

DEEPEST_TAPS = 1280  # taps times inputs in a packed panel, so that the L2 cache also holds the next block as it arrives
LONG_TAP = 64  # inputs, from which one tap makes a run that is long enough
BAND_PIXELS = 384  # so many repay packing the weights for themselves
SLOW_PACKING_PIXELS = 768  # for each thread; so many repay packing in the order in which a tile reads
TASKS_PER_THREAD = 4  # so that a thread that is held up leaves work to the others
CHUNK_COST = 8  # in pixels: finding its boxes, and the rows that their tiles leave idle
CHUNK_PIXELS = 1024  # at most, that are finished together and then handed to the epilogue
SPARSE_RUNS = 9  # of 64 inputs, in a packed panel whose zeros are skipped: about a quarter of the L2 cache
SPARSE_ROWS = 48  # of a matmul, from which skipping zeros repays packing the weight
WIDEST_DEPTHWISE = 32  # taps in a row, all of which are unrolled
WHOLE_LINE = 14  # pixels of a depthwise line whose sums fit the registers at once, so that padding can be left out
SUMMED_PIXELS, SUMMED_COLUMNS = 256, 64  # of the gradient that is packed for one product of the weight's gradient
SUMMED_ROWS = 576  # inputs times taps of that product, whose sums stay in the L2 cache
COPIED_INPUTS = 8  # channels of the weight's gradient for which one task adds up the bands' sums
KEY_BLOCK = 128  # keys whose scores exist at once, to stay in the L1 cache

# Sorting

MOST_PICKED_BY_PASSES = 12  # of a top-k; two passes over a short row for each beat partitioning it
