"""Copies, type conversions and resizing."""
