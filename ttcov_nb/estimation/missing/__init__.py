"""Condition a whole record on its observed values, in space and time. Start at `record`."""
