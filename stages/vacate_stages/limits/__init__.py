"""Keep a stage on its devices and within its budget, in the worker and in every Python that it starts.

Settings travel in environment variables. What no variable can set is applied by an import hook,
which ``site/sitecustomize.py`` installs in child interpreters. Those may belong to another
environment, so this package and ``frameworks`` import only the standard library and each other.
"""
