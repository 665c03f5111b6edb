"""Beam steps whose GPU memory is verified free before any of their outputs moves downstream."""

try:
    from ._inference import IsolatedRunInference
    from ._transforms import IsolatedFlatMap, IsolatedMap, IsolatedParDo
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(f"vacate.beam needs {error.name}; install vacate with its 'beam' extra") from None

__all__ = ["IsolatedFlatMap", "IsolatedMap", "IsolatedParDo", "IsolatedRunInference"]
