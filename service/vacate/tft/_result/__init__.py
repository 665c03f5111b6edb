"""The result: what a user can do with a finished job, such as reading its rows or exporting a model with it."""
