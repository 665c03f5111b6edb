"""`%%vacate`: a notebook's cell as a stage."""
