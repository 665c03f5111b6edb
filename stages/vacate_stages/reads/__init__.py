"""What a graph's stage reads besides its arguments, so that resume can tell when that has changed.

Every Python that such a stage starts imports this package, so it needs nothing but the standard library.
"""
