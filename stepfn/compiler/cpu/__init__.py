"""Optional speed."""
