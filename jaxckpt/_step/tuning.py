"""The tuned constants of whole steps, each with its reason. None of them bears on correctness."""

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
# A value this share of the largest argument, handed to or from a gradient, is planned with it.
HANDED_SHARE = 1 / 4
# A loop whose arithmetic takes under this share of its transfers' time hides none of them.
LIGHT_LOOP = 0.1
# A step that fits is left as it is, unless fused kernels save this share of its time.
WORTH_FUSING = 0.1

# Compiles for one scheme. Each corrects the estimate that chooses the next.
MOST_TRIALS = 4
# A plan must promise this share less time to be worth a compile. Less is the model's own error.
WORTH_COMPILING = 0.015
# Once one schedule has been compiled, another must promise this share less time, or memory.
WORTH_ANOTHER_SEARCH = 0.08
# The compiler's figure is seldom under this share of an estimate of temporaries.
OPTIMISM = 0.6
# The plain step is not compiled if even this share of its estimated temporaries is over the limit.
# That is far enough below `OPTIMISM` for a step that fits to be left as it is.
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
