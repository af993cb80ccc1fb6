"""Scores tool calls on the Berkeley Function Calling Leaderboard's rows."""
