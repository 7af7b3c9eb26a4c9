"""Every threshold and budget, with its reason. Losses and errors are in nats.

An *anchor* is a fit of one candidate to all the data, whose draws are reweighted to other candidates. A *block* is a
set of candidates that share fits. *Coverage* is an effective sample size, as a share of one fit's draws. A unit is
*hard* when importance sampling alone cannot leave it out. In integration, x is the *inner* parameters, which are
integrated out at each node, and the nodes are values of the *outer* ones.
"""

# --- Size limits.

#: Candidates, and candidates times units, for criteria that need a posterior. The pointwise losses must fit in memory.
MAX_SCORED, MAX_CELLS = 10_000, 50_000_000
#: Folds times observations: each fold keeps a mask. The entries of a joint term, which is factorised densely.
MAX_FOLD_CELLS, MAX_JOINT = 50_000_000, 3000
#: Candidates times parameters whose posterior paths are kept.
MAX_PATHS = 2_000_000
#: Observations times parameters squared, up to which the waicr column is cheap enough to compute unasked.
UNASKED_WORK = 1e9

# --- Tails, of importance weights and of estimates (Vehtari and others, 2024).

#: Above the first Pareto k there is no variance: weights are smoothed, and an sd is withheld. Above the second, no
#: sample of a usable size settles the mean: a candidate's weights are not trusted, and a mean is withheld.
FINITE_VARIANCE, FINITE_MEAN = 0.5, 0.7
#: Above this there is no fourth moment, so that an estimate's error is itself in doubt. Tipping points need that error.
FINITE_KURTOSIS = 0.25

# --- The verdict.

#: Within this of the best, a prior is practically as good. The tolerances for errors in nats are shares of it.
AS_GOOD = 0.5
#: A prior is one to avoid when it is this much worse, and also two standard errors worse.
CLEARLY_WORSE = 2.0
#: From this many optimised hyperparameters on, the apparent gain is mostly overfitting.
MANY_HYPERPARAMETERS = 5

#: Predictors are compared with the series itself at lags up to this: a year of weeks.
LONGEST_LAG = 52
#: With fewer test periods than this that do not overlap, a forecast's dse gets a note.
FEW_PERIODS = 8

# --- Estimates, and the check of priors. Moves are in posterior standard deviations.

#: Scalar quantities, and candidates times quantities: those that may be asked for, and those that come unasked.
MAX_QUANTITIES, MAX_ESTIMATES, UNASKED_ESTIMATES = 5000, 2_000_000, 20_000
#: Past this many candidates, estimates would double a sweep's time, and are made only on request.
UNASKED_CANDIDATES = 500
#: By default: the mass of the equal-tailed interval, and the probability that a claim needs.
INTERVAL, THRESHOLD = 0.95, 0.95
#: A claim sits on its threshold when its margin is below this, or two errors. At 0.95, it is 0.005 in probability.
NARROW_MARGIN = 0.05
#: A claim near its threshold is computed again while its margin's error is above this: 0.01 at 0.95.
MARGIN_ERROR = 0.1
#: The sd of an indicator is zero where its probability is 0 or 1, so its errors are held against at least this.
LEAST_INDICATOR_SD = 0.05
#: A conclusion depends on a prior whose halving or doubling moves it this far, or its interval's width by this factor.
LARGE_MOVE, WIDER = 0.5, 1.3
#: An estimate is withheld when twice its mean's error is a large move, or when a bias may be half of that error. Such
#: a bias moves p_positive by 0.05.
ESTIMATE_ERROR, ESTIMATE_BIAS = LARGE_MOVE / 2, LARGE_MOVE / 4
#: Its sd is withheld when its relative error is above the first number, or when mass beyond the draws may add the
#: second as a share to its variance.
SD_ERROR, UNSEEN_VARIANCE = 0.06, 0.1
#: A smaller move is not reported, even if it changes a sign.
SLIGHT_MOVE = 0.1
#: A prior conflicts with the data when a wider one raises the log evidence this much. One normal parameter must
#: lie 3.1 standard deviations out for that.
CONFLICT = 3.0
#: A far scale or a moved bound is tried where the likelihood promises to gain so many nats there.
PULL = 1.0
#: A bound is in question when this share of the draws is within half an sd of it. A normal that is cut off 1.7 sds
#: out has as many there, and is moved by a tenth of an sd.
NEAR_A_BOUND = 0.05
#: With this share near a bound at zero, a parameter's sign is in question. A normal with as many there is cut off 1.1
#: sds out, and is moved by a third of an sd.
SIGN_IS_OPEN = 0.11
#: Heavier tails have so many degrees of freedom. They are tried where the draws favour them by so many nats.
HEAVY_TAILS, TAIL_EVIDENCE = 4, 2.0
#: A weak prior has this many times the scale. A tipping point is sought within this factor of it.
WEAK, TIPPING_FACTOR = 16, 100
#: The most scenarios that a user may name.
MAX_SCENARIOS = 50
#: A number is clearly on one side of a limit when it is this many errors from it. Nearer than that, it is computed
#: again while its error is above this share of the limit, in at most so many rounds.
DECISIVE, PRECISE_SHARE, REFINEMENTS = 2, 0.25, 1
#: A check uses this many draws of the current posterior to judge how far they can be reweighted.
RESAMPLED = 1000
#: A check halves a scale at most this often, while the current posterior keeps this share of effective draws.
MOST_HALVINGS, WITHIN_REACH = 14, 0.4
#: The variance of the log ratio to the current prior: below the first a scale is skipped as no different, and
#: a prior whose doubling gives more than the second is strong, and expected to need fits.
NO_DIFFERENT, STRONG = 0.01, 0.1
#: A range is extended where its end gains this much in all and this much in its last step, in at most this many rounds.
PROMISING, RISING, EXTENSIONS = 1.0, 0.05, 3

# --- Validation.

#: Draws times observations of one call for predictions: 400 MB. Units times quantities in a table of influence.
MAX_PREDICTED, MAX_INFLUENCE = 50_000_000, 200_000
#: Scores rest on this many predictions of each observation, or on fewer where those are too many, down to the second.
SCORED_DRAWS, FEWEST_SCORED_DRAWS = 2000, 500
#: They are too many beyond this number over all the observations, whose mean then has little noise left.
SCORED_VALUES = 500_000
#: The mass of the central interval whose coverage is scored.
PREDICTION_INTERVAL = 0.9
#: So many leave-out fits at a time cost little beside a compilation, and are not shortened.
FULL_REFITS = 4
#: Where the user's draws leave a larger error in the total elpd, or in that of a unit whose own parameters had to be
#: integrated, integration is tried too. Such a unit's weights have a heavy tail, in which its error can hide.
TOTAL_ERROR_WANTED, UNIT_ERROR_WANTED = AS_GOOD / 2, AS_GOOD / 25

# --- Comparisons.

#: Below this difference in elpd, its normal approximation is poor, and no model is called better (Sivula and others).
CLEAR_LEAD = 4.0
#: Models are scored again, at most so many times, while a numerical error above this could change their ranking.
RANKING_ERROR, RANKING_ROUNDS = AS_GOOD / 4, 2

# --- Fits.

#: A fit past any of these is not used: R-hat, the share of divergences, and the effective sample size.
RHAT_LIMIT, DIVERGENT_LIMIT, FEWEST_EFFECTIVE = 1.05, 0.005, 100
#: With R-hat above this, chains are in different places. More care seldom joins them, and their spread is no guide.
HOPELESS_RHAT = 1.3
#: R-hat above this, the usual advice, only earns a note.
RHAT_NOTE = 1.01
#: Tuning steps: nutpie's default, fewer where the posterior's shape is known, and PyMC's default for hard fits.
TUNE, TUNE_WHITENED, TUNE_LONG = 400, 200, 1000
#: The usual limit on the depth of a trajectory's tree, and the least that a short fit gets.
DEPTH, LEAST_DEPTH = 10, 6
#: The least target_accept of a first fit, and of each more careful repeat.
ACCEPT = (0.0, 0.95, 0.99)
#: A fit that mixes slowly is run once more, this many times as long, and thinned.
LONGER = 5
#: A fit to part of the data enters few terms of the loss, so it gets this share of the draws, down to a least number.
#: So does one that only has to settle a finding, beside the user's own fit.
PARTIAL_SHARE, PARTIAL_DRAWS = 0.25, 250
#: A sweep that may need no more iterations than this starts on NumPy, which has nothing to compile.
FEW_ITERATIONS = 12_000
#: It moves to numba at this many leapfrog steps, which cost NumPy about as much as compiling does.
INTERPRETED_STEPS = 30_000
#: An ensemble, whose chains step together, gives way to NUTS if its draws would need more steps than this.
ENSEMBLE_STEPS = 8000
#: Observations times parameters, from which fits start at the MLE: finding the posterior costs more than sampling it.
START_AT_MLE = 1_000_000
#: Log-likelihood values kept between passes, over all fits: 480 MB. The rest are computed again.
KEPT_VALUES = 60_000_000

# --- When reweighted scores are trusted. Sample sizes are fractions of one fit's draws.

#: The effective sample size that a candidate needs, and one that a leave-out posterior needs.
COVERAGE, LEAVE_OUT_COVERAGE = 0.15, 0.02
#: A fold's posterior enters the loss of each of its tests, and so needs more than a leave-out posterior.
FOLD_COVERAGE = 0.1
#: With this much coverage, a candidate needs no fit of its own, and control variates may be centred on it.
WELL_SERVED = 0.4
#: Reweighting does not reach a prior on a hierarchy's scale if its log ratio rises by more than this over the top tenth
#: of a fit's draws. The fit's own prior then cut off a tail, which neither Pareto k nor the effective size shows.
RISING_RATIO = 0.5
#: A posterior rests on each fit whose draws hold this share of its weights, and reports the R-hat of those with more.
RESTS, REPORTS = 0.01, 0.05
#: The largest variance of the log ratio of normalising constants between the fits that an estimate joins.
#: It means an overlap of ten draws; with less, the errors are no longer linear.
LINK_VARIANCE = 0.1
#: Fits that overlap by fewer draws than this get a bridge of their own, which is then the more precise.
LINKED = 150
#: The limit on Hill's k. Leaving out a normal observation of leverage 0.7 gives this, and one of
#: leverage 1, whose weights have no finite mean, gives 0.85 ± 0.1.
HILL_LIMIT = 0.6
#: Beyond this, a unit may have leverage 1, and the draws may show nothing of how its absence moves the posterior.
HILL_UNREACHED = 0.8
#: The most mass, relative to that seen, that may lie in another mode, and beyond the fits' range.
IN_MODES, UNSEEN = 0.02, 0.05
#: In a check, up to this much beyond the range only adds to the errors. A short fit's range is narrow.
COUNTED = 0.2
#: A smaller effect of that mass on the loss goes into the error, and a larger one withholds the score.
UNSEEN_EFFECT = AS_GOOD
#: Above this pointwise variance WAIC strays from cross-validation (Vehtari, Gelman and Gabry, 2017).
WAIC_VARIANCE = 0.4

# --- Integrating a unit's own parameters at each draw.

#: They are sought only while that takes at most this many values of terms: a few seconds.
PROBED_TERMS = 300_000_000
#: They are integrated at as many draws as take this many values, but at no fewer than the second number.
#: At most so many units that share parameters are integrated.
OWN_VALUES, OWN_DRAWS, MAX_TURNS = 15_000_000, 500, 6
#: The larger budget of values where the scores themselves are wanted, and not only a check's differences.
THOROUGH_VALUES = 60_000_000
#: A Gaussian part is integrated at as many draws as take so many seconds, but at no fewer than the second number.
GAUSSIAN_SECONDS, FEWEST_GAUSSIAN_DRAWS = 1.0, 200
#: So many times, further hard units may join those that are integrated.
OWN_ROUNDS = 3
#: Of the hard units that are left, a check follows at most so many along lines, each with about so many values.
FOLLOWED_UNITS, LINE_VALUES = 40, 2_000_000

# --- The budget of fits, for each pass over a list of candidates.

#: Anchors per block, and the unusable ones after which the model, not the place, is at fault.
MAX_ANCHORS, MAX_BAD_ANCHORS = 16, 4
#: Anchors are placed with this margin of coverage, so that candidates stay covered when more fits join the pool.
ANCHOR_MARGIN = 1.3
#: With most of its mass in another mode, a candidate gets an anchor only while its block has fewer fits than this.
FITS_ACROSS_MODES = 4
#: Rounds of leave-out fits, which halve the gaps of a bridge, and the unusable fits after which a unit is given up.
REPAIR_ROUNDS, MAX_BAD_REPAIRS = 16, 2
#: A check compares priors on the same leave-out fits, which needs no bridge, and so it has fewer rounds.
CHECK_REPAIR_ROUNDS = 2
#: Beside the user's fit it makes at most so many of them at a time, which together cost about as much as two such fits.
CHECK_REFITS = 16
#: From this many fits at once on, the progress display says how many are planned.
LONG_RUN = 4
#: Further fits at the candidates that could win.
MAX_EXTRA = 4
#: The contenders are resolved when no rival's expected gain over the best exceeds REGRET, and those
#: that are as good have errors below PRECISION.
REGRET, PRECISION = 0.001, AS_GOOD / 10
#: Fits are planned on this many candidates of a block. Of a larger one they are planned on a sample of the second size.
#: The best of the rest, and about the third number of those whose scores are withheld, then join it, for some rounds.
WORKING, WORKING_SAMPLE, PROMOTED, MAX_PROMOTIONS = 128, 48, 16, 2
#: Modes are sought under this many candidates of a block, and under more once one of this mass is found.
SEARCHED, SEARCHED_AFTER_A_FIND, FIND = 3, 24, 1e-7
#: With more blocks than this, a block's pool is freed as soon as it is scored.
KEPT_POOLS = 4

# --- Integration.

#: The most Gaussian parameters, whose precision is factorised densely, and the most entries of their design matrix.
MAX_LATENT, MAX_DESIGN = 3000, 30_000_000
#: The most other parameters that a lattice covers. Beyond it draws are the nodes, and each family needs its own fits.
MAX_OUTER, MAX_DRAWN_FAMILIES = 12, 2
#: With this many parameters or fewer, a lattice can cover them all, and none need be Gaussian.
PLAIN_DIMENSIONS = 3
#: A lattice's first nodes in one, two, three and more dimensions.
FIRST_NODES = (32, 128, 256, 512)
#: A posterior gets a lattice of its own while its effective nodes are fewer than this share of those, up to a limit.
THIN_NODES, MAX_LATTICES = 0.12, 24
#: In three dimensions or more, a node hints at a ridge when it is this many standard deviations from every centre
#: and weighs this many effective nodes. A normal posterior's nodes there weigh a quarter of that at most.
RIDGE_DISTANCE, RIDGE_WEIGHT = 3.0, 2.0
#: So many hints are tried at a time. A ridge is followed for so many patches, while their log mass is above this.
RIDGE_TRIALS, RIDGE_PATCHES, RIDGE_MASS = 3, 6, -8.0
#: A place is unsampled when a node there would hold this share of any posterior's mass, or of a parameter's variance.
#: On a line, no ridge can slip between nodes, so the variance gets the second limit. It spares a log scale's long tail.
UNSAMPLED_SHARE, UNSAMPLED_SHARE_ON_A_LINE = 0.5, 2.0
#: An unsampled place needs no lattice if all the region around it holds less than this share, as the neck of a funnel
#: does.
SLIGHT_REGION = 0.01
#: The most patches along all of a family's ridges. A candidate with mass on a further one gets no estimates.
MAX_PATCHES = 44
#: An integrated score is trusted while its error is no worse than sampling's: this, plus a share of its gap.
INTEGRATION_ERROR, INTEGRATION_SHARE = 0.3 * AS_GOOD, 0.05
#: Lattices double until the error is a tenth of that. In many dimensions, once nodes are costly, the precision asked of
#: a contender suffices.
CUBATURE_ERROR, CUBATURE_SHARE, DEAR_CUBATURE_ERROR = INTEGRATION_ERROR / 10, INTEGRATION_SHARE / 10, PRECISION
#: Up to this many dimensions, nodes lie so densely that no ridge slips between them.
DENSE_DIMENSIONS = 2
#: They stop at this many nodes, this many nodes times units (2 GB would be passed), or about this many seconds.
MAX_NODES, NODE_VALUES, NODE_SECONDS = 8192, 10_000_000, 4.0
#: Rather than leave the scores to sampling, they may take this many times the nodes and the seconds.
LAST_RESORT = 8
#: Lattices give no estimates while the error in an outer parameter's mean is above this share of its sd.
UNSETTLED = 0.04
#: Lattices double while the probability of a positive value may be off by the first number. From an error of the
#: second, that probability is withheld.
FINE, COARSE = 0.01, 0.025
#: The first of these for a claim, whose probability is held against a threshold.
FINE_CLAIM = 0.003
#: The fewest draws that serve as nodes, and the fewest effective nodes, per dimension plus one, that a posterior needs.
FEWEST_DRAWN, FEWEST_NODES = 800, 1.5
#: A peak this far below the highest cannot gain weight, even without a unit. A second mode of x must be nearer.
NEGLIGIBLE, RIVAL = 60, 15
#: Besides the heaviest nodes, x is searched for a second mode at this many of the outermost.
RIVAL_NODES = 4
#: Besides all the data, x is searched for a second mode in this many of the folds.
RIVAL_FOLDS = 5
#: Nested folds of a Normal likelihood share one solve while they add or test at most this many observations.
RUN = 256
#: Beyond this condition number, or this bound on rounding in nats, a solve has too few digits left and counts as
#: failed. However slight its weight, a wrong leave-out density there could outweigh all the others.
WORST_CONDITION, MOST_ROUNDING = 1e14, 1.0
#: The most posterior mass at failed nodes, and the nats by which all of it could move a score.
LOST, LOST_EFFECT = 0.01, 5.0
#: Pairs of sites, per node, from which expectation propagation is corrected. Of more, a sample is taken.
CORRECTED_PAIRS = 60_000
#: The share of that correction that counts as error, and the size from which its series has failed for a unit. Up to
#: that size a held-out score was within 0.08 nats of exact, on rare events. At four times the size it was off by 3.
CORRECTION_DOUBT, LARGE_CORRECTION = 0.5, 0.03
#: The ranking score counts large corrections in full as error, and is withheld only once a unit's is twice that size.
FAILED_CORRECTION = 2 * LARGE_CORRECTION
#: The absolute score, unlike a difference, may be off by this much more, times the root of the number of observations:
#: a tenth of its data error.
LEVEL_ERROR = 0.05
#: Draws of the inner parameters over all the nodes, for paths and estimates: as many as a usual fit has.
INNER_DRAWS = 4096
#: From this skewness of a predictor on, the draws are reweighted to the true likelihood, within this many values
#: of it, if that leaves this share of effective draws. Otherwise a quantity's interval is withheld from the last
#: skewness on, which would move an end by a quarter of a standard deviation.
SKEWED, REWEIGHTED_VALUES, REWEIGHTED_SHARE, TOO_SKEWED = 0.15, 10_000_000, 0.2, 0.5

# --- The expansion.

#: WAICR is trusted while the prior moves the posterior by at most this many standard deviations,
#: and its curvature is at most this fraction of the likelihood's.
MAX_SHIFT, MAX_CURVATURE = 1.0, 0.5
#: At these distances from the MLE, in standard errors, the log prior may depart from its
#: quadratic by at most these many nats. Kinks and spikes fail here.
REMAINDERS = {1.0: 0.15, 2.0: 0.5, 3.0: 1.5}
#: Simulated data are averaged until differences near the best have this error. A study averages over a larger one.
SIMULATION_ERROR, STUDY_SIMULATION_ERROR = 0.003, 0.01
#: The most observations times parameters to simulate.
SIMULATION_BUDGET = 2e7

# --- Searches.

#: Valleys of the first pass to descend from, and restarts from a better point on a profile.
SEARCH_STARTS, SEARCH_RESTARTS = 4, 3
#: A point on a profile is better if it gains this much, times the root of the number of hyperparameters.
SEARCH_TOLERANCE = 0.01
#: Integration has no gradient, so beyond this many hyperparameters `auto` searches by reweighting.
SEARCH_BY_DIFFERENCES = 4
#: A search by reweighting stays where it has this coverage, and moves its anchor at most this often.
SEARCH_REACH, SEARCH_MOVES = 0.25, 8
