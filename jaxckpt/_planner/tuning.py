"""The planner's tuned constants, each with its reason. None of them bears on correctness."""

# Cutting a body into blocks.

# Nodes repeated to get one derived value. A rotary table or a causal mask takes about twenty.
MOST_DERIVED = 24
# Nodes with no matmul among them, between two places that may be cut. It gives a long elementwise
# program some blocks, and is more than any norm or activation has.
LONGEST_GAP = 96
# Gaps on each side that a cut is compared with: about the matmuls of one transformer layer.
NEIGHBOURS = 8
# A value that lives across more gaps than this is a skip connection, and is ignored in choosing
# cuts. An attention block's residual crosses six.
SKIP = 6
# Widths this close are a tie. They differ by statistics, not by activations.
TIE = 1.05
# A place this close to its narrowest neighbour is as good, and one this much narrower is a dip.
NARROW = 1.25
# A place is inside a block if it is this much wider than both places beside it, or `DEEP_BULGE`
# times wider than one of the `BULGE_REACH` nearest on each side, as an MLP's hidden layer is.
BULGE, DEEP_BULGE, BULGE_REACH = 1.5, 3, 3
# A place where one value is this share of all that crosses has nothing else in flight.
ONE_VALUE = 0.9

# A block's options.

# Corners of the hull of (bytes saved, cost). Each costs a search for regions.
MOST_CHOICES = 10
# A choice must save this share of the last one's bytes, or less, to be worth that search.
DISTINCT_CHOICE = 0.97
# A reduction that shrinks its operand this many times is a statistic, and is always saved.
STATISTIC = 32
# Slices for a region, at each level. More than 64 only adds time: what stays whole dominates.
SLICE_LEVELS = (4, 16, 64)
# Slices for a loss's head that is differentiated in the same pass. It has no choices to multiply
# them by, and each slice more adds up the gradient of the largest weight again.
FUSED_LEVELS = (2, 4, 8, 16, 32, 64)
# A head's time counts as up to this many times less than a layer's, of which there are many. FLOPs
# say too little of a head that is smaller still.
MOST_DILUTION = 8
# Regions in one list of nodes. Each is a loop to compile, and a block has few large values.
MOST_REGIONS = 4
# No value of fewer bytes is worth a loop, whose counters and copies take about as much.
SMALLEST_SLICED = 1 << 16
# A region takes in the values next to its center that have this share of its elements. The second
# share is tried if the first gives no region.
REGION_SHARES = (0.3, 0.9)
# A value within this factor of the limit stays whole: two slices save too little for a loop.
NEARLY_SMALL = 1.5
# Regions are compared at this many slices, the middle level. So is a pass that saves nothing cut.
TRIAL_SLICES = 16
# The narrowest tiles must hold no more than this share of their values, overlap included. Wider
# ones can't save what their loop and their repeated work cost.
WIDEST_TILE = 0.4
# Reflected padding of up to this many rows is followed a row at a time. A 9 x 9 kernel needs four.
BORDER = 4
# Tiles and passes are tried only where no plain axis has this many slices, which cost less.
ENOUGH_UNITS = 16
# They are also tried if micro-batches leave a value whole that has this share of their largest.
LEFT_WHOLE = 1 / 32
# Values down to these shares of the largest are computed again in each pass, and never stored.
STREAMED_SHARES = (1 / 3, 1 / 12, 1 / 48)
# The search for a maximum over segments is cut into blocks only if it can have this many.
FEWEST_BLOCKS = 8
# Slices in each pass of a whole step. Nothing else is large there, so it pays to go on past 64.
STREAM_SLICES = (4, 16, 64, 256)
# Each pass is a loop to compile. Ten rounds of Sinkhorn's algorithm take about forty.
MOST_STREAM_PASSES = 48
# Passes may compute the values that they stream this many times, on average. Statistics in every
# layer of a deep model would otherwise make the time quadratic in its depth.
MOST_STREAM_REPEATS = 12
# Passes must leave at most this share of the memory that one region does, as they repeat work.
WORTH_PASSES = 0.7
# A whole step is streamed only if it has at most this many nodes, as each pass looks at them all.
MOST_STREAM_NODES = 4000
# A weight is hidden behind a barrier too if it is broadcast to this many times its size.
SPREAD = 32

# Sums over slices.

# A bfloat16 sum of this many parts has about twice the rounding error of one part. A large one
# stays in bfloat16, as a float32 copy of all the gradients would outweigh what slicing saves.
FEW_PARTS, LARGE_SUM = 8, 1 << 20

# Loops.

# A loop may change strategy at each eighth of its steps. Finer mixes gain under 2% of its cost.
MIXES = 8
# These shares of a loop may run in groups of so many steps, which frees three quarters of their
# carries. Groups throughout would add a whole forward pass, however little is missing.
GROUPED_SHARES, FEW_STEPS = (1 / 16, 1 / 4, 1 / 2), 4
# Each level of nesting doubles the copies of the body that are compiled. This many nodes in all
# compile in seconds.
MOST_LOOP_NODES, MOST_LEVELS = 2400, 4
# The ratio between the group sizes that are tried. Memory is flat near the best one.
STRIDE_RATIO = 1.3
# Groups smaller than the square root of this share of the steps keep more carries than they save.
SMALLEST_GROUP = 16
# Segmentations of an inner loop that an outer one combines with its own.
MOST_INNER_SEGMENTATIONS = 6
# Copies of a body multiply where loops nest, so there a level must have this many groups or more.
NESTED_RADIX = 8
# Running the last of this many groups again adds under 1% to a loop's cost.
MANY_GROUPS = 30
# The steps that a while loop is taken to run, as iterative solvers do. It only weighs its cost.
ASSUMED_TRIPS = 16
# A body of this many blocks is a model of its own, and is solved as a chain. One layer has fewer.
CHAINED_BLOCKS = 4
# The schedules of such a chain that its loop is tried with.
MOST_CHAINED = 8
# A scan runs in time blocks only if it stacks more than this many carries: it keeps a few anyway.
BLOCKED_CARRIES = 4
# The shares of its largest stacked value, above which a time block takes in what is next to it.
TIME_BLOCK_SHARES = (1, 1 / 4, 1 / 16, 1 / 64, 0)
# A time block must leave this many times fewer bytes whole than none would, or than a smaller one.
TIME_BLOCK_GAIN = 1.5
# The values of a short time block take this share of the memory that none can avoid.
SHORT_TIME_BLOCK = 1 / 4

# The chain.

# Up to this many blocks the chain is solved exactly, in cubic time. Longer ones use a grid.
EXACT_STAGES = 14
# Points of a subproblem this close in memory are one. It bounds a front at a few hundred points.
CHAIN_TOLERANCE = 0.004
# A chain of more blocks than this tries fewer spans, and has this many times that tolerance.
LONG_CHAIN, LONG_CHAIN_TOLERANCE = 144, 2
# The cells of its grid have a multiple of this many blocks, which most layers' counts divide.
CELL_UNIT = 12
# Forward passes in a schedule, on average. Recomputing from the start each time would make the
# program quadratically long. A chain shorter than `SHORT_CHAIN` is cheap to compile anyway.
MOST_PASSES, SHORT_CHAIN = 4, 8

# Schemes for a whole gradient.

# The numbers of micro-batches that are tried: steps of 1.5 at most, up to the finest slicing.
MICROBATCHES = (2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64)
# Recomputation inside larger micro-batches is solved for only if they are this much cheaper than
# the next smaller ones that were. Less is within the error of the estimates.
WORTH_SOLVING = 0.02
# It is solved for at most this many sizes, as each takes as long as the whole step.
MOST_SOLVED_SIZES = 4
# If what stays whole is under this share of the largest micro-batches' memory, they divide it well.
WELL_DIVIDED = 1 / 8
# A batch larger than this is cut finer still, by this factor at a time, for as long as that halves
# the memory. Such plans are slow, so few are solved.
LARGE_BATCH, FINER, WORTH_FINER = 64, 8, 2
# The shares of the forward FLOPs, at its end, that may belong to a loss that couples examples.
LOSS_TAILS = (0, 0.02, 0.1)
# Candidates this close in memory are one. It is below the error of the estimates.
FRONT_TOLERANCE = 0.02

# Costs.

# When FLOPs are the objective, a byte moved counts as this many. It only breaks ties.
TRAFFIC_WEIGHT = 1e-7
# Starting a kernel then counts as this many bytes, so that fewer, larger slices are cheaper.
LAUNCH_BYTES = 16384
# Running a node that can't be fused again moves about this many times the bytes of its result.
UNFUSED_TRAFFIC = 8
# A fused node that is run again adds this share of the time that its result would take to move.
FUSED_TRAFFIC = 0.25

# The search.

# A larger candidate must be this much faster than the last one kept. Less is noise on any clock,
# and fewer candidates leave wider gaps for the estimates to err in.
WORTH_MEMORY = 0.004
# A deep model's estimates are checked on this many repeats of each run of layers: the first, the
# last and one between, as a schedule changes strategy along the way.
REPEATS = 3
# The most blocks in one repeat. Layers that alternate, as local and global ones do, take about 12.
LONGEST_PERIOD = 16
# That is done if no more than this share of the nodes remains. Otherwise it saves too little.
SHALLOW = 0.6
# If the estimate for those layers is off by more than this share, the whole model is compiled. The
# error may grow with the depth or not, and a wrong guess wastes either memory or compiles.
SHALLOW_ERROR = 0.15
# What was learnt from a few of the layers is raised by this, as a plan that is a little too
# large costs a compile.
CAUTION = 1.02
# The ratio of the largest estimate in a band to the smallest. Within it, one compile corrects all.
BAND = 1.5
# A point that is clearly faster than the next is compiled if it would fit with only this share of
# what it is predicted to need beyond its band's middle. Leaving it out would cost too much.
BENEFIT_OF_DOUBT = 0.5
# The compiler's figure is seldom under this share of the estimate.
OPTIMISM = 0.9
# XLA uses the gradients' buffers as scratch until it writes them. That has been seen to save up to
# these shares of the estimate, and of the gradients.
BORROWED_OF_ESTIMATE, BORROWED_OF_GRADIENTS = 0.4, 0.2
# A candidate this close to the least estimate often compiles to less, as it has fewer loops.
NEAR_LEAST = 1.15
# Other schemes whose smallest candidate is compiled before a budget is refused. Errors in the
# estimates are alike within a scheme, and differ between two.
MOST_FALLBACKS = 2
# New objects between two runs of the cycle collector, while planning. They take some megabytes.
OBJECTS_BETWEEN_COLLECTIONS = 100_000
# Seconds before progress is shown.
PATIENCE = 5.0

# Fused attention.

# cuDNN works in tiles of 64 queries or more, and below that the scores are no larger than the keys.
SHORTEST_FUSED = 64
# A kernel is checked on about this many tokens: several tiles, and a few megabytes of scores.
CHECKED_LENGTH = 512
# Its relative error in each result may be this. Rounding to bfloat16 gives about 0.005, and a mask
# or a scale that is wrong gives over 0.1.
KERNEL_TOLERANCE = 0.03
# A rewritten program is given up once this many of its plans, and no fewer, have failed to compile.
MOST_REFUSALS = 2

# Whole steps, and host offload.

# A value of fewer bytes stays on the card: starting its copy takes about as long as the copy. In a
# small model the limit is this share of the largest argument, so that it gets the same schedule.
LARGE, LARGE_SHARE = 1 << 20, 1 / 16
# The bytes of a slice that is streamed: a millisecond of transfer, and little of a card. In a small
# model it is this share of the arguments and results.
PIECE, PIECE_SHARE = 64 << 20, 1 / 256
# A value stays on the card between two uses that are closer than this share of the step.
NEAR = 1 / 24
# A table that takes this share of the budget is worth using in slices.
TABLE_SHARE = 1 / 8
# A loop whose arithmetic takes under this share of its transfers' time hides none of them.
LIGHT_LOOP = 0.1
# A step that fits is left as it is, unless fused kernels save this share of its time.
WORTH_FUSING = 0.1

# Compiles for one scheme. Each corrects the estimate that chooses the next.
MOST_TRIALS = 4
# If none of those fits, so many more are tried, each with half the memory of the last.
LATE_TRIALS = 2
# A plan must promise this share less time to be worth a compile. Less is the model's own error.
WORTH_COMPILING = 0.015
# Once one schedule has been compiled, another must promise this share less time, or memory.
WORTH_ANOTHER_SEARCH = 0.08
# The compiler's figure is seldom under this share of an estimate of temporaries.
STEP_OPTIMISM = 0.6
# The plain step is not compiled if even this share of its estimated temporaries is over the limit.
# That is far enough below `STEP_OPTIMISM` for a step that fits to be left as it is.
SURELY_NEEDED = 0.4
# A program of fewer equations compiles in about a second or less.
LONG_PROGRAM = 500
# Gradients under this share of the temporaries change little, wherever the update runs.
FEW_GRADIENTS = 1 / 8
# After a miss, the next plan aims this share of the budget lower still.
MARGIN = 0.01
# Schedules that leave these shares of the largest one's memory are compared, as what they free
# holds state that would otherwise travel.
SMALLER_SCHEDULES = (0.8, 0.6)
# Schedules are traced and laid out until one fits, up to this many for each Pareto front.
MOST_LAYOUTS = 4
# Budgets between the least and the state's own size that are tried when the host limits a plan.
ROOMS = 16
# A transfer that is hidden still counts for this share of its time, to rank what stays.
HIDDEN_WEIGHT = 0.02
# A loop that takes this share of the time has its own line in the timeline.
OWN_LINE = 0.02

# With `tune`, each plan runs this many steps, and its best counts. The first also loads kernels.
TIMED_STEPS = 2
# Plans that are compiled for each one that `tune` asks for, as some turn out not to fit.
TRIALS_FOR_A_RIVAL = 3
