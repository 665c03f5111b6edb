"""What vacate keeps on disk for a caller: workspaces, run records, and the scratch folders of direct calls."""
