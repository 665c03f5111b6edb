"""The one lifecycle behind every front end.

admit -> start -> [ job, job, ... ] -> tear down -> verify -> publish
`------------------- WorkerRun -------------------------'     `Gate'
"""
