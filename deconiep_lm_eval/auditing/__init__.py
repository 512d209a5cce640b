"""From a checkpoint to a verdict: the measurement, its statistics, the rule and the reports."""
