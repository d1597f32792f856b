"""The drivers that come with nnsched, one to a module. They are found through entry points, and are not public."""
