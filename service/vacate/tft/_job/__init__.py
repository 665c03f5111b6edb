"""The job: the Beam pipelines that analyse and transform the rows, inside the worker."""
