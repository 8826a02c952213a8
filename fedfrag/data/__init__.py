"""Readers, splits and windows."""
