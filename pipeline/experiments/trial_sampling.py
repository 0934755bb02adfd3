"""Choose the parameters of a sweep's next trial, never repeating an earlier trial."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution
from optuna.trial import FrozenTrial

from pipeline.experiments.search_space import SearchSpace

RANDOM_TRIAL_COUNT = 4  # The TPE sampler uses the results only after this many random trials.
MAX_RANDOM_ATTEMPTS = 100
SIGNIFICANT_DIGITS = 3

TrialParams = dict[str, Any]


def sample_params(search_space: SearchSpace, trials: Sequence[FrozenTrial]) -> TrialParams | None:
    """Return values that none of `trials` had, or None if every combination has been tried."""
    tried_params = [trial.params for trial in trials]
    candidates = itertools.chain(
        _sample_candidates(search_space, trials), _enumerate_grid(search_space, len(trials) + 1)
    )
    return next((params for params in candidates if params not in tried_params), None)


def _sample_candidates(
    search_space: SearchSpace, trials: Sequence[FrozenTrial]
) -> Iterator[TrialParams]:
    """Yield the TPE sampler's proposal, and then random ones."""
    # Seeding each trial separately makes a resumed sweep sample the same values.
    seed = len(trials)
    sampler = optuna.samplers.TPESampler(seed=seed, n_startup_trials=RANDOM_TRIAL_COUNT)
    # An in-memory copy keeps the rejected proposals out of the sweep's study.
    study = optuna.create_study(direction="maximize", sampler=sampler)
    study.add_trials(trials)
    random_sampler = optuna.samplers.RandomSampler(seed)
    for _ in range(1 + MAX_RANDOM_ATTEMPTS):
        params = study.ask(search_space).params
        yield {key: _round_value(value, search_space[key]) for key, value in params.items()}
        study.sampler = random_sampler


def _round_value(value: Any, distribution: BaseDistribution) -> Any:
    """Round a float, so that the printed commands are short, unless it would leave its range."""
    if not isinstance(distribution, FloatDistribution):
        return value
    rounded = float(f"{value:.{SIGNIFICANT_DIGITS}g}")
    return rounded if distribution.low <= rounded <= distribution.high else value


def _enumerate_grid(search_space: SearchSpace, max_value_count: int) -> Iterator[TrialParams]:
    """Yield every combination of up to `max_value_count` values per key."""
    value_lists = [_list_values(value, max_value_count) for value in search_space.values()]
    for values in itertools.product(*value_lists):
        yield dict(zip(search_space, values, strict=True))


def _list_values(distribution: BaseDistribution, max_count: int) -> Sequence[Any]:
    if isinstance(distribution, CategoricalDistribution):
        return distribution.choices[:max_count]
    low = vars(distribution)["low"]
    high = vars(distribution)["high"]
    if isinstance(distribution, FloatDistribution):
        return list(map(float, np.unique(np.linspace(low, high, max_count))))
    return range(low, high + 1)[:max_count]
