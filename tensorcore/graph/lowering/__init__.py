"""Turns an optimized graph into the launches of one plan."""
