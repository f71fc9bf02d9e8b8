"""Means over prompts, with their standard errors and 95% confidence intervals."""

import math
import statistics
from collections.abc import Sequence
from typing import Any

Z = statistics.NormalDist().inv_cdf(0.975)


def summarize(name: str, values: Sequence[float], is_rate: bool = False) -> dict[str, Any]:
    """{name, name_stderr, name_ci}, with None for what too few values cannot tell."""
    mean = statistics.fmean(values) if values else None
    stderr = interval = None
    if mean is not None and len(values) > 1:
        stderr = statistics.stdev(values) / math.sqrt(len(values))
        interval = wilson(mean, len(values)) if is_rate else [mean - Z * stderr, mean + Z * stderr]
    return {name: mean, f"{name}_stderr": stderr, f"{name}_ci": interval}


def wilson(rate: float, n: int) -> list[float]:
    """Wilson's score interval stays in [0, 1], and does not shrink to a point when every prompt is won."""
    centre = (rate + Z**2 / (2 * n)) / (1 + Z**2 / n)
    half_width = Z * math.sqrt(rate * (1 - rate) / n + Z**2 / (4 * n**2)) / (1 + Z**2 / n)
    return [max(0.0, centre - half_width), min(1.0, centre + half_width)]
