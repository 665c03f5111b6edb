"""Graphs of stages: their order, their resume keys, and the coordinator that runs them."""
