"""Many audits as one table, and other leaderboards' formats."""
