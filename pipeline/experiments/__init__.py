"""Model selection across runs: the leaderboard, paired comparisons, promotion and sweeps."""
