"""Changing a tensor's format: routes of passes, and the jobs that run them."""
