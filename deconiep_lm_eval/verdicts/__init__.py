"""From a checkpoint to a verdict: measurement, statistics, reports and leaderboard formats."""
