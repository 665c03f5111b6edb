"""Runs a stage in a process tree that can be ended for certain. Internal: use ``vacate``.

    caller -> template -> supervisor -> worker -> whatever the stage starts

``messages`` says who sends what to whom.
"""
