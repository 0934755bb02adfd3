"""Parse a sweep's search space from KEY=LOW..HIGH ranges and KEY=A,B,... choices."""

import math
from collections.abc import Iterable

from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
)

from pipeline.config.params import TrainParams
from pipeline.config.validation import suggest_choice
from pipeline.utils.errors import PipelineError

# The other parameters would change the validation split, on which the trials are compared.
SWEEPABLE_KEYS = ["seed", "data.fit", *(f"train.{key}" for key in TrainParams.model_fields)]
MIN_LOG_SCALE_RATIO = 10

SearchSpace = dict[str, BaseDistribution]


def parse_search_space(settings: Iterable[str]) -> SearchSpace:
    search_space = {}
    for setting in settings:
        key, _, values = setting.partition("=")
        key = key.strip()
        if key not in SWEEPABLE_KEYS:
            raise PipelineError(f"{key} cannot be swept; {suggest_choice(key, SWEEPABLE_KEYS)}")
        try:
            search_space[key] = _parse_distribution(values.strip(), is_float=key == "train.lr")
        except ValueError as error:
            raise PipelineError(
                f"Invalid sweep setting {setting}. Specify an increasing range such as 0.01..0.3, "
                "or a list of choices such as 64,128."
            ) from error
    return search_space


def format_distribution(distribution: BaseDistribution) -> str:
    """Return `distribution` in the syntax that `parse_search_space` reads."""
    if isinstance(distribution, CategoricalDistribution):
        return ",".join(map(str, distribution.choices))
    attributes = vars(distribution)
    return f"{attributes['low']}..{attributes['high']}"


def _parse_distribution(values: str, is_float: bool) -> BaseDistribution:
    if ".." not in values:
        choices = [choice.strip() for choice in values.split(",")]
        if not all(choices):
            raise ValueError(f"{values} contains an empty choice.")
        return CategoricalDistribution(list(dict.fromkeys(choices)))
    parse_bound = float if is_float else int
    low, high = map(parse_bound, values.split(".."))
    if is_float and not math.isfinite(high - low):
        raise ValueError(f"{values} is not a finite range.")
    use_log_scale = low > 0 and high >= MIN_LOG_SCALE_RATIO * low
    if is_float:
        return FloatDistribution(low, high, log=use_log_scale)
    return IntDistribution(int(low), int(high), log=use_log_scale)
