"""What a process finds that starts a worker's `__main__` again, in place of the user's script.

Lightning starts its further ranks with ``python -m``, and they run the worker's job. multiprocessing's "spawn" runs
this under another name, and its children get the script's classes and functions.
"""

from vacate_stages.process import restarts as _restarts

if __name__ == "__main__":
    _restarts.run_the_job()
else:
    globals().update(_restarts.definitions())
