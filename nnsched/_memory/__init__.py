"""Shared pools, the allocator, and the handles that name values in them."""
