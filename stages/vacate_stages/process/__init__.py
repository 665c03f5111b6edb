"""The processes behind a stage, from the template to the worker, and the caller's handle on them."""
