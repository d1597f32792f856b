"""Fixtures for tests that use nnsched. pytest loads this for every project, so it imports nnsched only on demand."""
