"""Turns a caller's rows into committed files: `plan`, then `stager` in each task, then `committer`.

No snapshot names a staged file until the commit, so a task may be retried. The later commit is merged later,
also within one bucket.
"""
